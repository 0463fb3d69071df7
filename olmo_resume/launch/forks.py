"""Forks a node's ranks from a server that has done the imports, so that they start at once.

The server is itself a fork of the agent, made before that has any thread. Unlike multiprocessing's,
it shares the agent's imports, and it ends all that it started when the agent dies, even by SIGKILL.
"""

import atexit
import ctypes
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch import attempt
from olmo_resume.launch.attempt import (
    Attempt,
    Began,
    Content,
    Culprit,
    Folder,
    Listening,
    Message,
    Moment,
    Status,
)
from olmo_resume.launch.stopping import SIGNALS

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.02
_SECONDS_TO_CLEAN_UP = 5.0


class _Change(NamedTuple):
    pid: int
    wait_status: int


@dataclass
class Rank:
    """A rank's process, as far as the agent has heard."""

    number: int
    pid: int
    exit_code: int | None = None  # Negative for a signal.
    suspended: bool = False
    listening: bool = False
    status: Status | None = None
    culprit: int | None = None
    folder: str | None = None
    first_step: int | None = None  # At which it took the run folder.
    last_step: Moment | None = None
    signals_sent: set[int] = field(default_factory=set)

    def send(self, number: int) -> None:
        if self.exit_code is None and number not in self.signals_sent:
            self.signals_sent.add(number)
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """Runs `entry` in each rank. The server closes the sockets in `not_inherited`."""

    def __init__(self, entry: Callable[[], object], not_inherited: Sequence[socket.socket]) -> None:
        self._control, servers_end = Pipe()
        self._inbox, ranks_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        _flush()
        if (pid := os.fork()) == 0:
            self._control.close()
            for each in (self._inbox, *not_inherited):
                each.close()
            _run_and_exit(partial(_serve, servers_end, ranks_end, entry))
        self._pid = pid
        servers_end.close()
        ranks_end.close()
        self._inbox.setblocking(False)
        self.ranks: list[Rank] = []

    def start(self, current: Attempt, environments: Sequence[Mapping[str, str]]) -> None:
        """Start a rank in each of these environments. The last ones must have ended."""
        with suppress(OSError):  # The next call names the cause.
            self._control.send((current, environments))
        while isinstance(pids := self._receive(), _Change):
            pass
        numbers = (int(environment["RANK"]) for environment in environments)
        self.ranks = [Rank(number, pid) for number, pid in zip(numbers, pids, strict=True)]

    def refresh(self) -> None:
        """Bring `ranks` up to date."""
        by_pid = {rank.pid: rank for rank in self.ranks}
        while self._control.poll():
            change = self._receive()
            if isinstance(change, _Change) and (rank := by_pid.get(change.pid)):
                rank.suspended = os.WIFSTOPPED(change.wait_status)
                if _has_ended(change.wait_status):
                    rank.exit_code = os.waitstatus_to_exitcode(change.wait_status)
        # Second, so that a rank that has ended has also been heard out.
        with suppress(BlockingIOError):
            while packet := self._inbox.recv(attempt.MAX_MESSAGE_BYTES):
                message: Message = pickle.loads(packet)
                if rank := by_pid.get(message.pid):
                    _note(rank, message.content)

    def close(self) -> None:
        """End the server, and all that it started."""
        if not self._control.closed:
            self._control.close()
            with suppress(OSError):
                os.kill(self._pid, signal.SIGCONT)
                os.waitpid(self._pid, 0)

    def _receive(self) -> _Change | list[int]:
        try:
            return self._control.recv()
        except (EOFError, OSError):
            raise OlmoResumeError(
                "The process that starts this node's ranks has died. Start this node again."
            ) from None


def _note(rank: Rank, content: Content) -> None:
    if isinstance(content, Listening):
        rank.listening = True
    elif isinstance(content, Culprit):
        rank.culprit = content.rank
    elif isinstance(content, Moment):
        rank.last_step = content
    elif isinstance(content, Folder):
        rank.folder = content.path
    elif isinstance(content, Began):
        rank.first_step = content.step if rank.first_step is None else rank.first_step
    elif content.state == "failed" and rank.status and rank.status.state == "stopped":
        rank.status = content._replace(state="stopped")  # As in its uploads. The stop still holds.
    else:
        rank.status = content


def _has_ended(wait_status: int) -> bool:
    return os.WIFEXITED(wait_status) or os.WIFSIGNALED(wait_status)


def _serve(control: Connection, to_agent: socket.socket, entry: Callable[[], object]) -> None:
    os.setsid()  # A kill of the agent's process group leaves it to clean up.
    for number in SIGNALS:  # Slurm signals every process of a job.
        signal.signal(number, signal.SIG_IGN)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # What a rank leaves running becomes this one's child.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # In case that it is suspended then.
    server, ranks = os.getpid(), set[int]()

    def be_rank(current: Attempt, environment: Mapping[str, str]) -> None:
        control.close()
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            sys.exit(1)
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.environ.update(environment)
        attempt.enter(current, to_agent)
        try:
            entry()
        finally:
            atexit._run_exitfuncs()

    try:
        with suppress(EOFError, ConnectionError):  # The agent has ended.
            while True:
                if control.poll(_POLL_SECONDS):
                    current, environments = control.recv()
                    started = [_fork(partial(be_rank, current, each)) for each in environments]
                    ranks.update(started)
                    control.send(started)
                while change := _next_change():
                    if change.pid in ranks:
                        control.send(change)
                        if _has_ended(change.wait_status):
                            ranks.remove(change.pid)
                            with suppress(OSError):
                                os.killpg(change.pid, signal.SIGKILL)
    finally:
        _end_descendants()


def _fork(work: Callable[[], None]) -> int:
    if (pid := os.fork()) == 0:
        _run_and_exit(work)
    return pid


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """As Python runs a program. A fork must never return into the code that made it."""
    code = 1
    try:
        work()
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def _next_change() -> _Change | None:
    with suppress(ChildProcessError):
        pid, wait_status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        return _Change(pid, wait_status) if pid else None
    return None


def _end_descendants() -> None:
    """Each that dies leaves its children to this process, for the next round."""
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    while (found := children()) and time.monotonic() < deadline:
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
        while _next_change():
            pass


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _flush() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
