"""A pool of threads for reads that may never return."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """Unlike ThreadPoolExecutor's, these threads let the process exit while a disk hangs."""

    def __init__(self, limit: int, prepare: Callable[[], object] = lambda: None) -> None:
        self._limit, self._prepare = max(limit, 1), prepare
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def submit(self, work: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            self._jobs.put((future, partial(work, *arguments)))
            if len(self._threads) < self._limit:
                self._threads.append(threading.Thread(target=self._serve, name="data", daemon=True))
                self._threads[-1].start()
        return future

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return the results in order, or raise the first item's error and drop the rest."""
        futures = [self.submit(work, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self, wait_seconds: float = 2.0) -> None:
        with self._lock:
            threads, self._threads = self._threads, []
            for _ in threads:
                self._jobs.put(None)
        deadline = time.monotonic() + wait_seconds
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        self._prepare()
        while job := self._jobs.get():
            future, work = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, work  # An idle thread must not keep its last batch alive.
