"""Work that one rank does for the others, whenever each comes to need it."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Once:
    """No collective: the first rank to ask does the work, and those that never ask lose nothing."""

    store: dist.Store
    node: int

    def __call__(self, key: str, work: Callable[[], T], *, each_node: bool) -> T:
        """The result or the error of the one call that the job, or this node, makes for `key`."""
        key = f"once/{self.node if each_node else 'job'}/{key}"
        if self.store.add(f"{key}/taken", 1) == 1:
            try:
                result = work()
            except Exception as error:
                self.store.set(key, pickle.dumps((None, error)).hex())
                raise
            self.store.set(key, pickle.dumps((result, None)).hex())
            return result
        pause_seconds = 0.005
        while not self.store.check([key]):  # `wait` would keep the store from the other threads.
            time.sleep(pause_seconds := min(2 * pause_seconds, 0.5))
        result, failure = pickle.loads(bytes.fromhex(self.store.get(key).decode()))
        if failure:
            raise failure
        return result
