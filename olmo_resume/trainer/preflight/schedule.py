"""Refuses a start whose schedule does not fit or jumps."""

from collections.abc import Callable
from contextlib import suppress

from olmo_resume.config import config_from_dict
from olmo_resume.data.mixture.listing import instances_in_use
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule, spans
from olmo_resume.optim.stage_schedules import check_schedules, refuse_a_jump
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.saved import SavedRun
from olmo_resume.trainer.state import Timetable

_MOST_UNREMARKED_RISE = 1.1


def check_schedule(
    timetable: Timetable, stage: int, replaces: SavedRun | None, warn: Callable[..., None]
) -> None:
    """Check this stage and each to come. `replaces` is the checkpoint, if its schedule differs."""
    config = timetable.config
    instances = timetable.instances
    now = timetable.next_start
    before = _schedule_of(replaces, instances)
    for warning in check_schedules(config, now, instances, stage, before):
        warn("%s", warning)
    if before and config.scheduler.name == "wsd":
        _warn_of_a_rise(before, timetable, warn)


def check_the_next_rate(timetable: Timetable, continuation: Continuation) -> None:
    """Refuse a resume at which the rate would jump, though nobody set it."""
    config = timetable.config
    instances = timetable.instances
    now = timetable.next_start
    span, mixed = (
        spans(config, now, instances)[0],
        timetable.state.parts.mixture.current is not None,
    )
    # After a reset of the optimizer the rate warms up again, and a score needs no rate.
    rewarms = "reset_optimizer_state" in continuation.pending_one_shots
    if not span.steps or rewarms or (config.eval_on_load and config.stop_after == 0):
        return
    before: Schedule | None = Schedule.at(config, now, instances, mixed=mixed)
    if continuation.branches:
        saved, earlier = continuation.saved, instances_in_use(continuation.data.earlier)
        before = _schedule_of(saved, earlier, mixed=saved.is_mixture)
    if before:
        after = Schedule.at(span.config, now, instances, mixed=mixed)
        stage = continuation.stage.number + span.stage - 1 if span.stage else None
        refuse_a_jump(before, after, now, stage)


def _schedule_of(saved: SavedRun | None, instances: int, mixed: bool = False) -> Schedule | None:
    with suppress(ConfigError):  # Other software may state too little.
        if saved and saved.progress and "scheduler" in saved.config:
            config = config_from_dict(saved.config)
            return Schedule.at(config, saved.progress, instances, mixed=mixed)
    return None


def _warn_of_a_rise(before: Schedule, timetable: Timetable, warn: Callable[..., None]) -> None:
    start = timetable.next_start
    after = timetable.after(start)
    old, new = (
        each.learning_rate(after.step, after.tokens) for each in (before, timetable.schedule(start))
    )
    if new > _MOST_UNREMARKED_RISE * old:
        warn(
            "The learning rate rises from %.4g to %.4g at step %d. To cool down from where it "
            "was, pass --optimizer.learning_rate=%.4g.",
            old,
            new,
            after.step,
            old,
        )
