"""When this process last finished a piece of a long job, which tells slow work from a hang."""

import time

_last = float("-inf")


def note() -> None:
    """Call it for each file or chunk that is done, and never for a wait or a retry."""
    global _last
    _last = time.monotonic()


def last() -> float:
    return _last
