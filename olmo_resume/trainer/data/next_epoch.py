"""Has the next epoch of plain `data.paths` shuffled before the run reaches it."""

from collections.abc import Callable
from dataclasses import dataclass

from olmo_resume.data.order import EpochOrder
from olmo_resume.trainer.callbacks.base import Callback, Step
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.state import Timetable

SLOW_TO_SHUFFLE = 1 << 20  # Instances. Fewer take milliseconds.


@dataclass
class NextEpoch(Callback):
    """For one rank of each disk. It acts in an epoch's last tenth, if the run goes beyond it."""

    data: TrainingData
    timetable: Callable[[], Timetable]

    def after_step(self, step: Step) -> None:
        order = self.data.order
        if not isinstance(order, EpochOrder) or order.instances < SLOW_TO_SHUFFLE:
            return
        timetable = self.timetable()
        now = timetable.state.progress
        left = timetable.instances - now.position
        last_of_epoch = now.step + left // timetable.config.global_train_batch_size
        if 10 * left <= order.instances and last_of_epoch < timetable.last_step:
            order.prepare(now.epoch + 1)
