"""The run's length, learning rate and clip thresholds, as pure functions of its progress."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.config.duration import has_reached, parse_duration
from olmo_resume.config.sections import Stage
from olmo_resume.errors import ConfigError
from olmo_resume.optim import olmo_core_schedule
from olmo_resume.progress import Progress

# The share of the way from the floor to the peak, by the share of the decay that is done.
_DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}


class Span(NamedTuple):
    """The steps that are still to be trained in one stage."""

    config: TrainConfig
    start: Progress
    steps: int | None  # None if that needs the size of the data.
    stage: int  # Its place in `stage_configs`.


class _StageBounds(NamedTuple):
    number: int  # Its place in `stage_configs`.
    start: Progress
    end: Progress | None  # None if that needs the size of the data.


class _Pace(NamedTuple):
    """The settings that decide when a run ends."""

    batch_size: int
    length: int
    duration: int | str

    def under(self, stage: Stage) -> "_Pace":
        return _Pace(
            batch_size=stage.set.get("global_train_batch_size", self.batch_size),
            length=stage.set.get("model.max_sequence_length", self.length),
            duration=stage.set.get("max_duration", self.duration),
        )

    def steps_until(self, point: int | str, now: Progress, instances: int | None) -> int | None:
        amount, unit = parse_duration(point)
        if unit == "steps":
            return amount - now.step
        if unit == "tokens":
            return max(-((now.tokens - amount) // (self.batch_size * self.length)), 0)
        if instances is None:
            return None
        in_this_epoch = max(instances - now.position, 0) // self.batch_size
        return max(in_this_epoch + (amount - now.epoch - 1) * (instances // self.batch_size), 0)

    def after(self, steps: int, now: Progress, instances: int | None) -> Progress:
        counts_epochs = instances and instances >= self.batch_size and steps > 0
        moved = now.after_skipping(steps, self.batch_size, instances or 0) if counts_epochs else now
        tokens = now.tokens + steps * self.batch_size * self.length
        return replace(
            now, step=now.step + steps, tokens=tokens, epoch=moved.epoch, position=moved.position
        )


def _tokens_per_step(config: TrainConfig) -> int:
    return config.global_train_batch_size * config.model.max_sequence_length


def _stages_ahead(
    config: TrainConfig, stages: list[Stage], now: Progress, instances: int | None
) -> list[_StageBounds]:
    """Those that the run has still to train in."""
    pace = _Pace(
        batch_size=config.global_train_batch_size,
        length=config.model.max_sequence_length,
        duration=config.max_duration,
    )
    ahead: list[_StageBounds] = []
    for number, next_stage in enumerate([*stages, None]):
        if next_stage is None or not has_reached(now, next_stage.at):
            left = pace.steps_until(pace.duration, now, instances)
            steps = next_stage and pace.steps_until(next_stage.at, now, instances)
            if not steps or (left is not None and left < steps):
                end = None if left is None else pace.after(left, now, instances)
                return [*ahead, _StageBounds(number, start=now, end=end)]
            end = pace.after(steps, now, instances)
            ahead.append(_StageBounds(number, start=now, end=end))
            now = end
        assert next_stage is not None
        pace = pace.under(next_stage)
    return ahead


def _end_without_stages(
    config: TrainConfig, now: Progress, instances: int | None
) -> Progress | None:
    return _stages_ahead(config, [], now, instances)[0].end


def last_step(config: TrainConfig, progress: Progress, instances: int | None) -> int | None:
    """The step on which `max_duration` ends, or None if that needs the size of the data."""
    end = _stages_ahead(config, config.stages, progress, instances)[-1].end
    return end.step if end else None


def spans(config: TrainConfig, progress: Progress, instances: int | None) -> list[Span]:
    """The rest of the run, stage by stage."""
    configs = stage_configs(config)
    return [
        Span(
            config=configs[number],
            start=start,
            steps=max(end.step - start.step, 0) if end else None,
            stage=number,
        )
        for number, start, end in _stages_ahead(config, config.stages, progress, instances)
    ]


@dataclass(frozen=True)
class Schedule:
    """`step` and `tokens` are always counted with the batch being trained on."""

    config: TrainConfig
    max_steps: int | None
    optimizer_reset: tuple[int, int] | None = None  # The step and tokens at which it was reset.
    max_tokens: int | None = None  # Those seen by `max_steps`, if the batch size may change.

    @classmethod
    def at(
        cls,
        config: TrainConfig,
        progress: Progress,
        instances: int | None,
        optimizer_reset: tuple[int, int] | None = None,
        *,
        mixed: bool = False,
    ) -> "Schedule":
        """`mixed` says that the data is a mixture, whose epoch an edit may have cut or extended."""
        if config.scheduler.name == "wsd":
            return cls._wsd(config, progress, instances, optimizer_reset)
        last = _end_without_stages(config, progress, instances)
        end = last.step if last else None
        duration = parse_duration(config.max_duration)
        if end is not None and instances is not None and duration.unit == "epochs":
            end += progress.fast_forwarded  # Skipping data must not bend the curve.
            if not mixed and progress.tokens == progress.step * _tokens_per_step(config):
                # One batch size throughout: OLMo's own length, whatever it or `epoch` passed over.
                end = duration.amount * (instances // config.global_train_batch_size)
        return cls(config, end, optimizer_reset)

    @classmethod
    def _wsd(
        cls,
        config: TrainConfig,
        now: Progress,
        instances: int | None,
        reset: tuple[int, int] | None,
    ) -> "Schedule":
        """Its decay is placed from the end, which the batch sizes to come may move.

        They are left out, as a run that is resumed with overrides cannot know them, unless the
        decay would then not fit, or would begin in a stage that should hold the peak.
        """
        if (last := _end_without_stages(config, now, instances)) is None:
            return cls(config, None, reset)
        alone, settings = cls(config, last.step, reset, last.tokens), config.scheduler
        stages = [
            replace(stage, set={k: v for k, v in stage.set.items() if k != "max_duration"})
            for stage in config.stages
        ]
        ahead = _stages_ahead(config, stages, now, instances)
        boundary, last = ahead[0].end, ahead[-1].end
        if boundary is None or last is None:
            return alone
        whole = cls(config, last.step, reset, last.tokens)
        fits = alone.end_from(now) - (settings.t_decay or 0) >= settings.t_warmup
        too_soon = alone.is_decaying(boundary) and not whole.is_decaying(boundary)
        return whole if too_soon or not fits else alone

    def end_from(self, now: Progress) -> int:
        """Where the schedule ends, in its own units."""
        return self._end(now.step, now.tokens)

    def time(self, step: int, tokens: int) -> int:
        return tokens if self.config.scheduler.units == "tokens" else step

    def learning_rate(self, step: int, tokens: int) -> float:
        now = self.time(step, tokens)
        warmup = int(self.config.scheduler.t_warmup)
        if self.optimizer_reset is not None:
            start = self.time(*self.optimizer_reset)
            if now < start + warmup:
                return self._curve(start + warmup, step, tokens) * (now - start) / warmup
        return self._curve(now, step, tokens)

    def clip_factor(self, step: int, tokens: int) -> float:
        """What the clip thresholds are multiplied by. As in OLMo, it lags by one step."""
        settings = self.config.scheduler
        length, factor = settings.grad_clip_warmup_steps, settings.grad_clip_warmup_factor
        if length is None or factor is None or step <= 1:
            return 1.0
        before = self.time(step - 1, tokens - _tokens_per_step(self.config))
        return factor if before <= int(length) else 1.0

    def is_decaying(self, now: Progress) -> bool:
        """Whether the decay of `wsd` began before this point."""
        settings = self.config.scheduler
        if settings.name != "wsd" or (self.max_steps is None and settings.t_max is None):
            return False
        left = self.end_from(now) - self.time(now.step, now.tokens)
        return left < (settings.t_decay or 0)

    def check_decay(self, now: Progress, where: str = "", *, begins: bool = False) -> None:
        """Refuse a decay of `wsd` that does not fit. `begins`: the schedule is new from here."""
        settings = self.config.scheduler
        if settings.name != "wsd" or (self.max_steps is None and settings.t_max is None):
            return
        first = max(int(settings.t_warmup), self.time(now.step, now.tokens) if begins else 0)
        left = max(self.end_from(now) - first, 0)
        # A branch or stage that was meant for a token count begins up to a step after it.
        slack = self.time(0, _tokens_per_step(self.config) - 1) if first > settings.t_warmup else 0
        if (settings.t_decay or 0) > left + slack:
            after = (
                "scheduler.t_warmup" if first == int(settings.t_warmup) else f"step {now.step:,}"
            )
            end = "max_duration" if settings.t_max is None else "scheduler.t_max"
            raise ConfigError(
                f"{where}scheduler.t_decay is {settings.t_decay:,} {settings.units}, but only "
                f"{left:,} are left after {after}. Shorten it, or raise {end}."
            )

    def _end(self, step: int, tokens: int) -> int:
        settings, duration = self.config.scheduler, parse_duration(self.config.max_duration)
        if settings.t_max is not None:
            return int(settings.t_max)
        if duration.unit == settings.units:
            return duration.amount
        if self.max_steps is None:
            raise ValueError("The schedule's length depends on the size of the data.")
        if self.max_tokens is not None:
            return self.time(self.max_steps, self.max_tokens)
        steps_left = self.max_steps - step
        return self.time(self.max_steps, tokens + steps_left * _tokens_per_step(self.config))

    def _curve(self, now: int, step: int, tokens: int) -> float:
        settings, peak = self.config.scheduler, self.config.optimizer.learning_rate
        name, warmup = settings.name, int(settings.t_warmup)
        if name == "olmo_core":
            end = self._end(step, tokens)
            return olmo_core_schedule.learning_rate(settings.olmo_core or {}, peak, now, end)
        if name != "constant" and now < warmup:
            first = 0.1 * peak if settings.warmup_min_lr is None else settings.warmup_min_lr
            return first + (peak - first) * now / warmup
        if name in ("constant", "constant_with_warmup"):
            return peak
        inverse_sqrt = peak * math.sqrt(warmup / max(now, 1))
        if name == "inverse_sqrt_with_warmup":
            return inverse_sqrt
        end, final = self._end(step, tokens), settings.alpha_f * peak
        if name == "wsd":
            length = settings.t_decay or 0
            if now <= end - length:
                return peak
            done = 1.0 if now >= end else (now - end + length) / length
            return final + (peak - final) * _DECAYS[settings.decay](done)
        done = 1.0 if now >= end else (now - warmup) / (end - warmup)
        cosine = _DECAYS["cosine"](done)
        shapes = {"linear_with_warmup": 1 - done, "cosine_linear_envelope": cosine * (1 - done)}
        rate = final + (peak - final) * shapes.get(name, cosine)
        return max(rate, inverse_sqrt) if name == "max_scheduler" else rate
