"""Finds a rank that the others wait for in every step."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from olmo_resume.distributed import waits
from olmo_resume.distributed.world import World

STEPS_TIMED = 8  # Before each audit.
_LEAST_SHARE, _LEAST_SECONDS = 0.1, 0.02  # Of a delay that is worth a warning.


class Timing(NamedTuple):
    """Of one rank's passes in one step."""

    seconds: float
    waiting_seconds: float


class Straggler(NamedTuple):
    rank: int
    seconds: float  # For which it holds up a step.
    share: float


def straggler(steps: Sequence[Sequence[Timing]]) -> Straggler | None:
    """Each step has a timing for each rank."""
    found = []
    for timings in steps:
        waited = [each.waiting_seconds for each in timings]
        rank = waited.index(min(waited))
        delay = statistics.median(waited[:rank] + waited[rank + 1 :]) - waited[rank]
        found.append(Straggler(rank, delay, delay / max(each.seconds for each in timings)))
    if len(found) < STEPS_TIMED or len({each.rank for each in found}) > 1:
        return None
    least = min(found, key=lambda each: each.seconds)
    return least if least.seconds >= _LEAST_SECONDS and least.share >= _LEAST_SHARE else None


class StepTimer:
    def __init__(self) -> None:
        self._timings: deque[Timing] = deque(maxlen=STEPS_TIMED)
        self._running: tuple[float, waits.Waits] | None = None

    def start(self) -> None:
        self._running = time.perf_counter(), waits.Waits()
        waits.add_to(self._running[1])

    def stop(self) -> None:
        """After the step's wait for the device."""
        waits.add_to(None)
        if self._running:
            (began, waited), self._running = self._running, None
            self._timings.append(Timing(time.perf_counter() - began, waited.seconds))

    def find_straggler(self, world: World) -> Straggler | None:
        """Collective."""
        if len(self._timings) < STEPS_TIMED:
            return None
        return straggler(list(zip(*world.gather(list(self._timings)), strict=True)))
