"""Gives a rank its microbatches for any position. It keeps no position of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np
import torch

from olmo_resume.data.batch import Batch
from olmo_resume.data.dataset import Dataset
from olmo_resume.data.order import BatchSource, locate
from olmo_resume.errors import StorageError
from olmo_resume.progress import Progress
from olmo_resume.storage.threads import ThreadPool

_Place = tuple[int, int, int]  # A batch's epoch, position and number.


@dataclass(frozen=True)
class StepData:
    start: Progress  # After skipped batches and the end of an epoch.
    indices: np.ndarray  # The global batch.
    microbatches: dict[int, Batch]  # This rank's, by their number within the step.


@dataclass(frozen=True)
class _Pending:
    indices: Future[np.ndarray]
    microbatches: dict[int, Future[Batch]]

    @property
    def futures(self) -> list[Future]:
        return [self.indices, *self.microbatches.values()]


class Loader:
    """`load` is a function of its arguments. Threads read the next `prefetch` steps ahead.

    Given the number of a step's microbatches, `share` lists those that this rank works on.
    """

    def __init__(
        self,
        dataset: Dataset,
        order: BatchSource,
        *,
        batch_size: int,
        microbatch_size: int,
        sequence_length: int,
        instances: int | None = None,
        share: Callable[[int], Sequence[int]] = range,
        threads: int = 1,
        prefetch: int = 2,
        pin: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._instances = instances or len(dataset)  # In an epoch.
        locate(Progress(), batch_size, self._instances)  # Refuses less data than one batch.
        self.dataset, self.order = dataset, order
        self._batch_size, self._microbatch_size = batch_size, microbatch_size
        self._sequence_length, self._prefetch = sequence_length, prefetch
        self._numbers = share(-(-batch_size // microbatch_size))
        self._pin, self._timeout_seconds = pin and torch.cuda.is_available(), timeout or None
        self._pending: dict[_Place, _Pending] = {}
        if self._pin:
            # A new thread starts on GPU 0, where pinning would open a context for every rank.
            device = torch.cuda.current_device()
            self._pool = ThreadPool(threads, lambda: torch.cuda.set_device(device))
        else:
            self._pool = ThreadPool(threads)

    def load(self, progress: Progress, skip: Sequence[tuple[int, int]] = ()) -> StepData:
        starts = [locate(progress, self._batch_size, self._instances, skip)]
        for _ in range(self._prefetch):
            after = starts[-1].after_step(self._batch_size, self._sequence_length)
            starts.append(locate(after, self._batch_size, self._instances, skip))
        places = [(start.epoch, start.position, start.next_batch) for start in starts]
        self._keep_only(places)
        for place, start in zip(places, starts, strict=True):
            if place not in self._pending:
                self._pending[place] = self._request(start)
        pending = self._pending.pop(places[0])
        if self._timeout_seconds and wait(pending.futures, self._timeout_seconds).not_done:
            raise StorageError(
                f"The data for step {progress.step + 1} did not arrive within "
                f"{self._timeout_seconds:g} s. Check the storage, or raise data.timeout."
            )
        microbatches = {number: future.result() for number, future in pending.microbatches.items()}
        return StepData(starts[0], pending.indices.result(), microbatches)

    def close(self) -> None:
        self._keep_only([])
        self._pool.close()

    def _keep_only(self, places: list[_Place]) -> None:
        for place in self._pending.keys() - places:
            for future in self._pending.pop(place).futures:
                future.cancel()

    def _request(self, start: Progress) -> _Pending:
        # Jobs start in order, so a microbatch never waits for indices that have no thread.
        indices = self._pool.submit(self.order.batch_at, start, self._batch_size)
        return _Pending(
            indices, {n: self._pool.submit(self._read, indices, n) for n in self._numbers}
        )

    def _read(self, indices: Future[np.ndarray], number: int) -> Batch:
        first = number * self._microbatch_size
        chosen = indices.result()[first : first + self._microbatch_size]
        return self.dataset.read(chosen, pin=self._pin)
