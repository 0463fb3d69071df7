"""Times a rank's waits for the others. The slowest rank is the one that waits the least."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Waits:
    on_host: float = 0.0
    on_device: list[tuple[torch.cuda.Event, torch.cuda.Event]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The device must have ended the collectives."""
        return self.on_host + sum(began.elapsed_time(end) for began, end in self.on_device) / 1000


_current: Waits | None = None


def add_to(waits: Waits | None) -> None:
    """From now on. With None, nothing is timed."""
    global _current
    _current = waits


@contextmanager
def timed(*, on_device: bool) -> Iterator[None]:
    """Around a collective, or the wait for one. On a GPU it is the current stream that waits."""
    if (waits := _current) is None:
        yield
    elif on_device:
        began, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        yield
        end.record()
        waits.on_device.append((began, end))
    else:
        began_at = time.perf_counter()
        yield
        waits.on_host += time.perf_counter() - began_at
