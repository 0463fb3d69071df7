"""The rest of a run, stage by stage: whether each stage's schedule fits, and any step's rate."""

from collections.abc import Iterable, Sequence

from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule, Span, last_step, spans
from olmo_resume.progress import Progress


def moves_the_schedule(config: TrainConfig, keys: Iterable[str]) -> bool:
    moves_decay = ("max_duration",) if config.scheduler.name == "wsd" else ()
    return any(key.startswith(("scheduler.", *moves_decay)) for key in keys)


def check_course(
    config: TrainConfig,
    now: Progress,
    instances: int | None,
    begun: int = 0,
    replaced: Schedule | None = None,
) -> list[str]:
    """Refuse a stage that does not fit, and return warnings.

    `begun` stages are past. `replaced` is the schedule that led here, if it was another.
    """
    rest, before, earlier = spans(config, now, instances), replaced, 0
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
        if span.steps and before and not is_new and _moves_a_decay(before, schedule, span.start):
            warnings.append(
                f"stages[{begun + span.stage - 1}] changes the tokens in a step during the decay, "
                f"which moves its end, so the rate jumps after step {span.start.step:,}. For an "
                "even decay, set scheduler.t_max, or give max_duration in scheduler.units."
            )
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


def _moves_a_decay(before: Schedule, after: Schedule, now: Progress) -> bool:
    decays = before.is_decaying(now) or after.is_decaying(now)
    return decays and before.end_from(now) != after.end_from(now)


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
