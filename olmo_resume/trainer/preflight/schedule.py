"""Refuses a start whose schedule does not fit or jumps, or that would write into its trunk."""

from collections.abc import Callable
from contextlib import suppress

from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.source import Description
from olmo_resume.config import config_from_dict, stage_configs
from olmo_resume.data.mixture.listing import instances_in_use
from olmo_resume.errors import CheckpointError, ConfigError, StorageError
from olmo_resume.optim.course import check_course, refuse_a_jump
from olmo_resume.optim.schedule import Schedule, spans
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.decide import Origin
from olmo_resume.resume.find import canonical
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.storage.files import redact
from olmo_resume.trainer.state import Timetable

_MOST_UNREMARKED_RISE = 1.1


def check_schedule(
    timetable: Timetable, stage: int, replaces: Description | None, warn: Callable[..., None]
) -> None:
    """Check this stage and each to come. `replaces` is the checkpoint, if its schedule differs."""
    config, instances, now = timetable.config, timetable.instances, timetable.next_start
    before = _schedule_of(replaces, instances)
    for warning in check_course(config, now, instances, stage, before):
        warn("%s", warning)
    if before and config.scheduler.name == "wsd":
        _warn_of_a_rise(before, timetable, warn)


def check_the_next_rate(
    timetable: Timetable, stage: int, saved: Description, continuation: Continuation
) -> None:
    """Refuse a resume at which the rate would jump, though nobody set it."""
    config, instances, now = timetable.config, timetable.instances, timetable.next_start
    span, mixed = spans(config, now, instances)[0], timetable.state.mixture.current is not None
    # After a reset of the optimizer the rate warms up again, and a score needs no rate.
    rewarms = "reset_optimizer_state" in continuation.acting
    if not span.steps or rewarms or (config.eval_on_load and config.stop_after == 0):
        return
    before: Schedule | None = Schedule.at(config, now, instances, mixed=mixed)
    if continuation.branches:
        was_mixed = bool(saved.parts.get("mixture", {}).get("current"))
        before = _schedule_of(saved, instances_in_use(continuation.data.earlier), mixed=was_mixed)
    if before:
        after = Schedule.at(span.config, now, instances, mixed=mixed)
        refuse_a_jump(before, after, now, stage + span.stage - 1 if span.stage else None)


def _schedule_of(saved: Description | None, instances: int, mixed: bool = False) -> Schedule | None:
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
            *(old, new, after.step, old),
        )


def spare_the_trunk(
    folder: RunFolder, catalog: Catalog, origin: Origin, saved: Description
) -> None:
    """Collective, for a start with another schedule than its checkpoint's.

    A remote folder holds one history, so a branch there would replace the run's. A run that only
    goes on from its newest upload, in another save_folder, is no branch.
    """
    config = folder.config
    if not (config.remote_save_folder and config.load_path) or any(folder.statuses()):
        return
    if config.dry_run or (config.eval_on_load and config.stop_after == 0):
        return
    theirs = saved.config.get("remote_save_folder")
    shared = bool(theirs) and canonical(str(theirs)) == canonical(config.remote_save_folder)
    shared |= bool(saved.run_id) and saved.run_id == catalog.run_id
    trunk = saved.config.get("save_folder") or "."
    if folder.world.any(not shared or canonical(trunk) == canonical(config.save_folder)):
        return
    continues = origin.place != "outside" and not origin.restarts_count
    if continues and not _asks_for_a_branch(folder, catalog, saved):
        return
    raise ConfigError(
        f"This start gives the run of {trunk} another schedule in a new save_folder, but keeps "
        f"its remote_save_folder, {redact(config.remote_save_folder)}, where it would replace "
        "that run's checkpoints. Pass another --remote_save_folder, or null. To change that "
        "run itself, use its own save_folder, or --load_path=null --try_load_latest_save."
    )


def _asks_for_a_branch(folder: RunFolder, catalog: Catalog, saved: Description) -> bool:
    """Whether load_path names an earlier step of this run, or any step of it for a cooldown."""
    config, location, step = folder.config, folder.config.load_path or "", None
    if not folder.world.any(location.startswith("hf://")):
        with suppress(CheckpointError, StorageError):  # It need not be there still.
            named = folder.store.catalog_at(location).current[:1]
            step = next((c.step for c in named if c.head and c.head.run_id == saved.run_id), None)
    if not saved.run_id and saved.progress:  # OLMo's checkpoints name no run.
        step = saved.progress.step
    newest = max((checkpoint.step for checkpoint in catalog.current), default=0)
    cools = any(each.scheduler.name == "wsd" for each in stage_configs(config))
    return step is not None and (cools or step < newest)
