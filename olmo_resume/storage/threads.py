"""A parallel map that never holds up the process's exit, as a ThreadPoolExecutor would."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return the results in order. After an error nothing more is begun, and it is raised."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    queue = iter(range(len(items)))

    def drain() -> None:
        while not errors and (index := next(queue, None)) is not None:
            try:
                results[index] = work(items[index])
            except BaseException as error:
                errors[index] = error

    others = [threading.Thread(target=drain, daemon=True) for _ in items[1:threads]]
    for thread in others:
        thread.start()
    drain()
    for thread in others:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results
