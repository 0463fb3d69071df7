"""Stops a run whose loss has risen far above its lowest."""

from olmo_resume.config import TrainConfig
from olmo_resume.optim.schedule import Schedule
from olmo_resume.resume.steering import Steering
from olmo_resume.trainer.callbacks.base import Callback, Step


class EarlyStopping(Callback):
    def __init__(self, config: TrainConfig, steering: Steering) -> None:
        self._config, self._steering = config, steering

    def after_step(self, step: Step) -> None:
        config, lowest = self._config, self._steering.lowest_loss
        factor = config.early_stopping_factor
        if factor is None or not lowest or step.number % config.canceled_check_interval:
            return
        now = Schedule(config, None).time(step.number, step.tokens)
        if now > config.scheduler.t_warmup and step.loss > factor * lowest:
            step.request_stop(
                f"the loss, {step.loss:.4g}, is over early_stopping_factor times its lowest"
            )
