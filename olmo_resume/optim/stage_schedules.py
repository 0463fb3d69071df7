"""The rest of a run, stage by stage: whether each stage's schedule fits, and any step's rate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule, Span, last_step, spans
from olmo_resume.progress import Progress

# A change of the rate is a jump if it is more than both of these shares.
_JUMP_OF_THE_RATE, _JUMP_OF_THE_PEAK = 0.1, 0.01


def moves_the_schedule(config: TrainConfig, keys: Iterable[str]) -> bool:
    moves_decay = ("max_duration",) if config.scheduler.name == "wsd" else ()
    return any(key.startswith(("scheduler.", *moves_decay)) for key in keys)


def check_schedules(
    config: TrainConfig,
    now: Progress,
    instances: int | None,
    begun: int = 0,
    replaced: Schedule | None = None,
) -> list[str]:
    """Refuse a stage that does not fit, and return warnings.

    `begun` stages are past. `replaced` is the schedule that led here, if it was another.
    """
    rest = spans(config, now, instances)
    before = replaced
    earlier = 0
    warnings = []
    for span in rest:
        sets = (key for stage in config.stages[earlier : span.stage] for key in stage.set)
        is_new = moves_the_schedule(span.config, sets)
        if is_new and replaced is not None:  # Such as a trunk's own decay, within a cooldown.
            warnings.append(
                f"stages[{begun + span.stage - 1}] changes the schedule again after step "
                f"{span.start.step:,}. If this start's is to hold to the end, remove that stage."
            )
        is_new |= span is rest[0] and replaced is not None
        schedule = Schedule.at(span.config, span.start, instances)
        # A decay that is under way may be reshaped.
        begins = is_new and not (before and before.is_decaying(span.start))
        if span.steps:
            where = f"In stages[{begun + span.stage - 1}], " if span.stage else ""
            schedule.check_decay(span.start, where, begins=begins)
        if span.steps and span is not rest[0] and before:
            refuse_a_jump(before, schedule, span.start, begun + span.stage - 1)
        before, earlier = schedule, span.stage
    last, end = rest[-1], last_step(config, now, instances)
    if end is not None and rest[1:] and end < last.start.step:
        raise ConfigError(
            f"stages[{begun + last.stage - 1}] begins after step {last.start.step:,}, and its "
            f"max_duration ends at step {end:,}. Count max_duration from the start of the run."
        )
    idle = last.stage - (last.stage > 0 and last.steps == 0)
    if end is not None and config.stages[idle:]:
        at = config.stages[idle].at
        warnings.append(
            f"The run ends at step {end:,}, so stages[{begun + idle}], at {at}, takes no step."
        )
    return warnings


def refuse_a_jump(before: Schedule, after: Schedule, now: Progress, stage: int | None) -> None:
    """Refuse a rate that jumps at `now`, though the user has set no other.

    `stage` is the place in `stages` of the one that begins there, or None at a resume.
    """
    was, config = before.config, after.config
    peak, end = config.optimizer.learning_rate, config.scheduler.t_max
    if peak != was.optimizer.learning_rate or end != was.scheduler.t_max:
        return
    reshaped = replace(before, config=replace(was, scheduler=config.scheduler))
    try:
        old, new = (each.learning_rate(now.step, now.tokens) for each in (before, after))
        is_new_curve = _curve_of(was) != _curve_of(config)
        meant = new if is_new_curve else reshaped.learning_rate(now.step, now.tokens)
    except ValueError:  # It depends on the size of the data, which is not known.
        return
    next_step = now.after_step(config.global_train_batch_size, config.model.max_sequence_length)
    if cools_from_above := is_new_curve and new > old and after.is_decaying(next_step):
        meant = old
    least = _JUMP_OF_THE_PEAK * peak
    if any(abs(new - rate) <= max(_JUMP_OF_THE_RATE * rate, least) for rate in (old, meant)):
        return

    form = "--{}={}".format if stage is None else "`{}: {}`".format
    ways, new_end = [], after.end_from(now)
    if cools_from_above:
        cause = "the cooldown begins at the peak"
    else:
        old_end, units = before.end_from(now), config.scheduler.units
        cause = f"the schedule's end moves from {old_end:,} to {new_end:,} {units}"
        ways.append(f"{form('scheduler.t_max', old_end)} keeps the old curve, and then its floor")
    if old and new:
        rate = f"{peak * old / new:.6g}"
        ways.append(f"{form('optimizer.learning_rate', rate)} goes on from the present rate")
    ways.append(f"{form('scheduler.t_max', new_end if end is None else 'null')} accepts the jump")
    where = "Pass one of these from now on" if stage is None else f"Add one to stages[{stage}]"
    raise ConfigError(
        f"The learning rate would jump from {old:.4g} to {new:.4g} after step {now.step:,}, since "
        f"{cause}. {where}: {'; '.join(ways)}."
    )


def _curve_of(config: TrainConfig) -> tuple[object, ...]:
    settings = config.scheduler
    decay = settings.t_decay if settings.name == "wsd" else None
    return settings.name, settings.units, settings.olmo_core, decay


def tokens_by(rest: Sequence[Span], step: int) -> int:
    """The tokens seen once that step is taken."""
    config, start, *_ = _span_of(rest, step)
    each = config.global_train_batch_size * config.model.max_sequence_length
    return start.tokens + (step - start.step) * each


def rate_of(rest: Sequence[Span], step: int, instances: int | None) -> float | None:
    """None if that depends on the size of the data, which is not known."""
    config, start, *_ = _span_of(rest, step)
    try:
        return Schedule.at(config, start, instances).learning_rate(step, tokens_by(rest, step))
    except ValueError:
        return None


def _span_of(rest: Sequence[Span], step: int) -> Span:
    return next((span for span in reversed(rest) if span.start.step < step), rest[0])
