"""The one thread pool. Unlike ThreadPoolExecutor, it lets the process exit while a disk hangs."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from olmo_resume.storage import activity

T = TypeVar("T")
R = TypeVar("R")


class ThreadPool:
    """Starts jobs in order, on up to `threads` threads. Each thread first calls `prepare`."""

    def __init__(self, threads: int, prepare: Callable[[], object] = lambda: None) -> None:
        self._limit, self._prepare = max(threads, 1), prepare
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def submit(self, work: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            self._jobs.put((future, partial(work, *arguments)))
            if len(self._threads) < self._limit:
                self._threads.append(threading.Thread(target=self._serve, name="pool", daemon=True))
                self._threads[-1].start()
        return future

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return the results in order. An error drops the jobs that have not begun.

        Those that have begun are waited for, since they may use what the caller is about to close.
        """
        futures = [self.submit(work, item) for item in items]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            begun = [future for future in reversed(futures) if not future.cancel()]
        wait(begun)
        return [future.result() for future in futures]

    def close(self, wait_seconds: float = 2.0) -> None:
        """End the threads once the queue is empty."""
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


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`ThreadPool.map`, on threads that end with the call. With one, the caller does the work."""

    def noted(item: T) -> R:
        result = work(item)
        activity.note()
        return result

    items = list(items)
    if min(threads, len(items)) <= 1:
        return [noted(item) for item in items]
    with closing(ThreadPool(threads)) as pool:
        return pool.map(noted, items)
