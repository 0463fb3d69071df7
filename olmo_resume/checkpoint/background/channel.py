"""Collectives for background threads, through the job's key-value store.

They poll, because a blocking wait would hold the store's connection against every other thread,
and could be neither bounded nor cancelled.
"""

import json
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from olmo_resume.errors import StorageError


class Channel:
    """Joins `members`, which are ranks. The first is the root. Values are JSON."""

    def __init__(
        self,
        store: dist.Store,
        members: Sequence[int],
        rank: int,
        timeout_seconds: float,
        cancelled: threading.Event,
    ) -> None:
        self.members, self.position = members, members.index(rank)
        self.is_root = self.position == 0
        self._store = store
        self._rank = rank
        self._cancelled = cancelled
        self._timeout_seconds, self._round = timeout_seconds, 0
        self._longest_pause_seconds = max(0.02, len(members) / 4000)  # Spares the store's server.
        self._announced: list[str] = []

    @contextmanager
    def _next_key(self) -> Iterator[str]:
        self._round += 1
        try:
            yield str(self._round)
        except dist.DistError as error:
            raise StorageError(
                f"Rank {self._rank} lost contact with the job while saving: "
                f"{str(error).splitlines()[0]}. Start the job again to resume."
            ) from None

    def _wait(self, ready: Callable[[], bool], timeout_seconds: float) -> bool:
        start = time.monotonic()
        while not ready():
            waited = time.monotonic() - start
            pause = min(0.0005 + waited / 20, self._longest_pause_seconds)
            if waited > timeout_seconds or self._cancelled.wait(pause):
                return False
        return True

    def _gave_up(self, ranks: Sequence[int]) -> StorageError:
        shown = ", ".join(map(str, ranks[:16])) + (" and more" if len(ranks) > 16 else "")
        return StorageError(
            f"A checkpoint was given up: rank {shown} did not answer within "
            f"{self._timeout_seconds:g} s (hang_timeout). Check that rank and its storage, "
            "then start the job again to resume from the last whole checkpoint."
        )

    def gather(self, value: Any) -> list[Any]:
        """Give the root every member's value. The others do not wait, and get an empty list."""
        if len(self.members) == 1:
            return [value]
        with self._next_key() as key:
            self._store.append(key, json.dumps([self._rank, value]) + "\n")  # type: ignore[attr-defined]
            self._store.add(f"{key}/count", 1)
            if not self.is_root:
                return []
            count = len(self.members)
            self._wait(lambda: self._store.add(f"{key}/count", 0) == count, self._timeout_seconds)
            values = dict(json.loads(line) for line in self._store.get(key).splitlines())
            if missing := [rank for rank in self.members if rank not in values]:
                raise self._gave_up(missing)
            for used in (key, f"{key}/count", *self._announced):  # Everyone has read these.
                self._store.delete_key(used)
            self._announced.clear()
        return [values[rank] for rank in self.members]

    def broadcast(self, value: Any = None, *, patient: bool = False) -> Any:
        """Give every member the root's value. Patient members wait until they are cancelled."""
        if len(self.members) == 1:
            return value
        with self._next_key() as key:
            if self.is_root:
                self._store.set(key, zlib.compress(json.dumps(value).encode(), 1))  # type: ignore[arg-type]
                self._announced.append(key)
                return value
            # Longer than the root waits, so that its verdict on a silent rank arrives first.
            timeout_seconds = math.inf if patient else 2 * self._timeout_seconds
            if not self._wait(lambda: self._store.check([key]), timeout_seconds):
                raise self._gave_up(self.members[:1])
            return json.loads(zlib.decompress(self._store.get(key)))
