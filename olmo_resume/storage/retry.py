"""Tries a remote call again until its time is up, and keeps secrets out of what is said."""

import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from olmo_resume.errors import OlmoResumeError, StorageError, UserError
from olmo_resume.storage.files import redact
from olmo_resume.storage.threads import ThreadPool

log = logging.getLogger(__name__)
T = TypeVar("T")

TRAINED_VARIABLE = "OLMO_RESUME_NODE_HAS_TRAINED"  # In this job. `launch` sets it at a recovery.
TIMEOUT_VARIABLE = "OLMO_RESUME_REMOTE_TIMEOUT"
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_current = threading.local()
_late_writes: list[Future] = []


class TransientError(Exception):
    """A fault that may pass. Its text is safe to show."""


class RefusedError(StorageError):
    """Status 403, which is also S3's word for a missing key to one who may not list the bucket."""


class UnavailableError(StorageError):
    """No answer came in time that says anything of the file."""


class OtherVersionError(StorageError):
    """The file has another ETag or date than it had: it was replaced, or a mirror has answered."""

    def __init__(self, url: str, version: str, size: int | None) -> None:
        super().__init__(
            f"{redact(url)} was replaced since the job started. Put the file back, and resume."
        )
        self.version, self.size = version, size


class DeadlinePassed(BaseException):
    """Ends a call that was given up. Not an Exception, which libraries would try again."""


def timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "120"
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds, such as 120.")


def stop_if_expired() -> None:
    if time.monotonic() > getattr(_current, "deadline", math.inf):
        raise DeadlinePassed


def with_retries(verb: str, url: str, attempt: Callable[[], T], size_bytes: int = 0) -> T:
    """Repeat the attempt while it raises TransientError, for a time that grows with the transfer.

    It runs on a thread of its own, since no library's timeout covers a server that trickles.
    """
    allowed_seconds = timeout_seconds() + size_bytes / _SLOWEST_BYTES_PER_SECOND
    deadline, cause = time.monotonic() + allowed_seconds, "no good answer"
    writes = verb in ("write", "delete")

    def repeat() -> T:
        nonlocal cause
        _current.deadline = deadline
        if writes:  # A write that was given up may still land, and must not undo this one.
            wait(list(_late_writes), allowed_seconds)
        pause_seconds, jitter = 0.1, random.SystemRandom()  # Not training's generator.
        while True:
            stop_if_expired()
            try:
                return attempt()
            except TransientError as fault:
                cause = str(fault)
                log.debug(f"Trying again to {verb} {redact(url)}: {cause}")
            time.sleep(pause_seconds * jitter.uniform(0.5, 1))
            pause_seconds = min(2 * pause_seconds, 5)

    outcome = (pool := ThreadPool(1)).submit(repeat)
    pool.close(wait_seconds=0)
    if wait([outcome], allowed_seconds).done:
        error = outcome.exception()
        if error is None:
            return outcome.result()
        if isinstance(error, (OlmoResumeError, FileNotFoundError)):
            raise error from None
        if not isinstance(error, DeadlinePassed):
            raise error
    elif writes:
        _late_writes.append(outcome)
        outcome.add_done_callback(_late_writes.remove)
    raise UnavailableError(
        f"Cannot {verb} {redact(url)}: {cause}, after trying for {allowed_seconds:.0f} s. Check "
        f"the server and the network, or allow more seconds with {TIMEOUT_VARIABLE}."
    )


def is_requeued() -> bool:
    """Whether this very command has run before, so that what is missing now is no typing error."""
    restarts = os.environ.get("SLURM_RESTART_COUNT") or "0"
    signs = "OLMO_RESUME_EXPECT_CHECKPOINT", TRAINED_VARIABLE
    return restarts != "0" or any(map(os.environ.get, signs))


def wait_if_requeued(location: str, look: Callable[[], T]) -> T:
    """Call `look`. A requeued job gives what it finds missing time to come back."""

    def attempt() -> T:
        try:
            return look()
        except (FileNotFoundError, NotADirectoryError):
            raise TransientError("it is missing at the start of a requeued job") from None

    try:
        return attempt() if is_requeued() else look()
    except TransientError:
        return with_retries("read", location, attempt)


def may_pass(status: int) -> bool:
    return status in (408, 409, 425, 429) or status >= 500


def error_for_status(verb: str, url: str, status: int, detail: str = "") -> Exception:
    """What an HTTP status calls for."""
    if status in (404, 410):
        return FileNotFoundError(f"{redact(url)} does not exist")
    if may_pass(status):
        return TransientError(f"HTTP status {status}{detail}")
    advice = {
        401: "Check the credentials",
        403: "Check the credentials, what they may access, and the name",
        416: "The file is truncated, or was changed while in use: copy it again",
    }.get(status, "Check the URL")
    kind = RefusedError if status == 403 else StorageError
    return kind(f"Cannot {verb} {redact(url)}: HTTP status {status}{detail}. {advice}.")


def drop_queries(text: str) -> str:
    """Also drop the query from a path with no host, as HTTP libraries print them."""
    return re.sub(r"\?[^\s'\"]+", "", redact(text))
