"""The run's length, learning rate and clip thresholds, as pure functions of its progress."""

import math
from dataclasses import dataclass

from olmo_resume.config import TrainConfig
from olmo_resume.config.duration import parse_duration
from olmo_resume.progress import Progress


def _tokens_per_step(config: TrainConfig) -> int:
    return config.global_train_batch_size * config.model.max_sequence_length


def last_step(config: TrainConfig, progress: Progress, instances: int | None) -> int | None:
    """The step on which `max_duration` ends, or None if that needs the size of the data."""
    duration, batch_size = parse_duration(config.max_duration), config.global_train_batch_size
    if duration.unit == "steps":
        return duration.amount
    if duration.unit == "tokens":
        return progress.step + max(
            -((progress.tokens - duration.amount) // _tokens_per_step(config)), 0
        )
    if instances is None:
        return None
    later_epochs = duration.amount - progress.epoch - 1
    in_this_epoch = max(instances - progress.position, 0) // batch_size
    return progress.step + max(in_this_epoch + later_epochs * (instances // batch_size), 0)


@dataclass(frozen=True)
class Schedule:
    """`step` and `tokens` are always counted with the batch being trained on."""

    config: TrainConfig
    max_steps: int | None
    optimizer_reset: tuple[int, int] | None = None  # The step and tokens at which it was reset.

    @classmethod
    def at(
        cls,
        config: TrainConfig,
        progress: Progress,
        instances: int,
        optimizer_reset: tuple[int, int] | None = None,
    ) -> "Schedule":
        end, duration = last_step(config, progress, instances), parse_duration(config.max_duration)
        if end is not None and duration.unit == "epochs":  # Skipping data must not bend the curve.
            end += progress.fast_forwarded
            if progress.tokens == progress.step * _tokens_per_step(config):
                # One batch size throughout: OLMo's own length, whatever it or `epoch` passed over.
                end = duration.amount * (instances // config.global_train_batch_size)
        return cls(config, end, optimizer_reset)

    def time(self, step: int, tokens: int) -> int:
        return tokens if self.config.scheduler.units == "tokens" else step

    def learning_rate(self, step: int, tokens: int) -> float:
        now, warmup = self.time(step, tokens), int(self.config.scheduler.t_warmup)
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

    def _end(self, step: int, tokens: int) -> int:
        settings, duration = self.config.scheduler, parse_duration(self.config.max_duration)
        if settings.t_max is not None:
            return int(settings.t_max)
        if duration.unit == settings.units:
            return duration.amount
        if self.max_steps is None:
            raise ValueError("The schedule's length depends on the size of the data.")
        steps_left = self.max_steps - step
        return self.time(self.max_steps, tokens + steps_left * _tokens_per_step(self.config))

    def _curve(self, now: int, step: int, tokens: int) -> float:
        settings, peak = self.config.scheduler, self.config.optimizer.learning_rate
        name, warmup = settings.name, int(settings.t_warmup)
        if name != "constant" and now < warmup:
            first = 0.1 * peak if settings.warmup_min_lr is None else settings.warmup_min_lr
            return first + (peak - first) * now / warmup
        if name in ("constant", "constant_with_warmup"):
            return peak
        inverse_sqrt = peak * math.sqrt(warmup / max(now, 1))
        if name == "inverse_sqrt_with_warmup":
            return inverse_sqrt
        end, final = self._end(step, tokens), settings.alpha_f * peak
        done = 1.0 if now >= end else (now - warmup) / (end - warmup)
        cosine = (1 + math.cos(math.pi * done)) / 2
        shapes = {"linear_with_warmup": 1 - done, "cosine_linear_envelope": cosine * (1 - done)}
        rate = final + (peak - final) * shapes.get(name, cosine)
        return max(rate, inverse_sqrt) if name == "max_scheduler" else rate
