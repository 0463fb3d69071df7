"""What a rank that `launch` started knows of its job, and tells its agent. Imports no torch.

A job is a series of attempts. Each has new ranks, on the nodes that the job then has.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from olmo_resume.storage.files import redact

if TYPE_CHECKING:
    from olmo_resume.checkpoint.memory.client import Holders
    from olmo_resume.config import TrainConfig

PAUSE = signal.SIGUSR2  # Asks the ranks to end after this step, so that the job can change nodes.
GOES_ON = os.EX_TEMPFAIL  # The exit code of ranks that ended in good order, with steps to go.
MAX_MESSAGE_BYTES = 1 << 16

Kind = Literal["rank failed", "node lost", "node left out", "node left", "node joined", "signal"]


class Moment(NamedTuple):
    step: int
    time: float  # Unix time.


@dataclass(frozen=True)
class Interruption:
    """Why an attempt ended before the job did."""

    kind: Kind
    cause: str
    node: str | None
    time: float  # When it was noticed.
    last_step: Moment | None  # The last that was trained before it.
    ranks: int


@dataclass(frozen=True)
class Attempt:
    number: int
    arguments: tuple[str, ...]  # The config file and the overrides,
    config: TrainConfig | None  # and what they said when the job began.
    holders: Holders
    gpus: int  # That this node showed when its agent started.
    began: Moment | None  # Where and when the job took its run folder, if an earlier attempt did.
    interruptions: tuple[Interruption, ...]  # Those that the run's events do not have yet.


class Listening(NamedTuple):
    """A signal no longer kills the rank."""


class Culprit(NamedTuple):
    """The rank that the roll call found at fault."""

    rank: int


class Folder(NamedTuple):
    """The run's. A script may choose another than its arguments name."""

    path: str


class Began(NamedTuple):
    """The folder is on this job's branch, so a later attempt goes on from its newest state."""

    step: int


class Status(NamedTuple):
    state: str
    step: int
    reason: str | None
    exit_code: int | None


Content = Listening | Culprit | Folder | Began | Status | Moment


class Message(NamedTuple):
    pid: int
    content: Content


_current: Attempt | None = None
_to_agent: socket.socket | None = None


def enter(attempt: Attempt, to_agent: socket.socket) -> None:
    """Make this process a rank of that attempt."""
    global _current, _to_agent
    _current, _to_agent = attempt, to_agent


def current() -> Attempt | None:
    """None under any other launcher."""
    return _current


def config_for(arguments: Sequence[str]) -> TrainConfig | None:
    """As the agent read it: a file that is edited while the job runs is for the next job."""
    return _current.config if _current and _current.arguments == tuple(arguments) else None


def began() -> Moment | None:
    """Where and when the job began, if this attempt is not the one that began it."""
    return _current.began if _current else None


def trained_before() -> bool:
    """Whether an earlier attempt of this job trained a step."""
    return _current is not None and any(each.last_step for each in _current.interruptions)


def report_culprit(rank: int) -> None:
    _send(Culprit(rank))


def report_folder(path: str) -> None:
    _send(Folder(os.path.abspath(path)))


def report_began(step: int) -> None:
    _send(Began(step))


def report_listening() -> None:
    _send(Listening())


def report_status(state: str, step: int, reason: str | None, exit_code: int | None) -> None:
    _send(Status(state, step, reason and redact(reason)[:2000], exit_code))


def report_step(step: int) -> None:
    """That step is trained, and `Attempt.interruptions` are recorded."""
    _send(Moment(step, time.time()))


def _send(content: Content) -> None:
    if _to_agent is not None:
        with suppress(OSError):  # The agent has gone, and takes this rank along.
            _to_agent.send(pickle.dumps(Message(os.getpid(), content)))
