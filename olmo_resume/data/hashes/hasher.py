"""Hashes files on threads of its own, while the run goes on."""

import threading
import time
from concurrent.futures import CancelledError, Future, wait

from olmo_resume.data.arrays import ArrayFile
from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage import activity
from olmo_resume.storage.threads import ThreadPool

_THREADS = 2


class Hasher:
    def __init__(self) -> None:
        self._pool = ThreadPool(_THREADS)
        self._closing = threading.Event()
        self._jobs: dict[str, Future[str | None]] = {}
        self._advanced = threading.Event()

    def add(self, copy: str, array: ArrayFile) -> None:
        self._jobs[copy] = self._pool.submit(self._hash, array)

    def wait(self, seconds: float) -> None:
        """Until all are hashed, or the time is up."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if not wait(self._jobs.values(), min(left, 1.0)).not_done:
                return
            if self._advanced.is_set():  # Only here: it would hide a hang of the training.
                self._advanced.clear()
                activity.note()

    def take_finished(self) -> dict[str, str | None]:
        """Each copy's hash, once. None if the file could not be read as it was."""
        done = [copy for copy, job in self._jobs.items() if job.done()]
        return {copy: self._jobs.pop(copy).result() for copy in done}

    def close(self) -> None:
        self._closing.set()
        for job in self._jobs.values():
            job.cancel()
        self._pool.close()

    def _hash(self, array: ArrayFile) -> str | None:
        def on_chunk(_: object) -> None:
            self._advanced.set()
            if self._closing.is_set():
                raise CancelledError

        try:
            whole = array.hash_whole(on_chunk)
            array.read(0, 1)  # It fails if the file has changed meanwhile.
        except (OlmoResumeError, OSError):  # The loader meets the same, and reports it.
            return None
        return whole
