"""Keeps `train_data/unread/` from growing with each edit of the data."""

from dataclasses import dataclass

from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.trainer.callbacks.base import Callback, Step
from olmo_resume.trainer.data.files import TrainingData


@dataclass
class ListCleanup(Callback):
    """For one rank of each disk. It waits for a step in the new order, by which time no rank
    reads the old lists, and a start can no longer be refused."""

    data: TrainingData
    _is_done: bool = False

    def after_step(self, step: Step) -> None:
        if not self._is_done:
            self._is_done, order = True, self.data.order
            mixture = order.mixture if isinstance(order, MixtureOrder) else None
            self.data.files.lists.keep_only(mixture)
