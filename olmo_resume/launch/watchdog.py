"""Ends a job in which a rank has died or hung, and says which rank it was.

One stuck rank soon holds up all the others, so each rank only has to watch its own progress.
The first to notice calls the roll through the store. Every rank that still can answers with
its stack, and the caller publishes the verdict. Until then a rank costs the store one small
query now and then, and a beat costs one assignment.

A rank whose long phase is getting somewhere, as a load or a compilation does, says so in the
store. That keeps the ranks that wait for it alive too.
"""

import faulthandler
import json
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from olmo_resume.distributed.names import name_ranks
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch import attempt
from olmo_resume.storage import activity
from olmo_resume.storage.files import redact

_SECONDS_TO_ANSWER = 4.0
_SECONDS_TO_EXIT = 30.0
_SECONDS_TO_MEET_AN_ERROR = 10.0
_QUERIES_PER_SECOND = 500  # From all ranks together.
_MOST_CHARACTERS = 20_000
_FRAMES_SHOWN = 60
_STACKS_SHOWN = 6
_COMPILER = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


class Answer(NamedTuple):
    """What a rank says at the roll call."""

    rank: int
    beats: int
    phase: str
    stack: str
    in_collective: bool = False
    error: str = ""


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:500]


def _own_traceback(error: BaseException) -> str | None:
    """Python's traceback from where the trainer called the user's code, if it passed any."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    others = os.path.dirname(os.path.dirname(dist.__file__)) + os.sep, "<"
    entry, inside = error.__traceback__, False
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        is_python = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
        if inside and not (is_python or file.startswith((ours, *others))):
            return "".join(traceback.format_exception(type(error), error, entry))[
                -_MOST_CHARACTERS:
            ]
        entry, inside = entry.tb_next, inside or file.startswith(ours)
    return None


def _suspects(answers: list[Answer]) -> list[Answer]:
    """The ranks that the others seem to wait for: outside a collective, behind, or apart."""
    found = [answer for answer in answers if not answer.in_collective] or answers
    fewest_beats = min(answer.beats for answer in found)
    found = [answer for answer in found if answer.beats == fewest_beats]
    company = Counter(answer.stack for answer in found)
    least = min(company.values())
    return [answer for answer in found if company[answer.stack] == least]


def _culprit(answers: list[Answer], ranks: int, caller: int) -> int | None:
    """The first rank that `verdict` names."""
    if silent := set(range(ranks)) - {answer.rank for answer in answers}:
        return min(silent)
    if failed := [answer.rank for answer in answers if answer.error]:
        return caller if caller in failed and len(failed) < ranks else None
    suspects = _suspects(answers)
    return suspects[0].rank if len(suspects) < len(answers) else None


def _compiler_positions() -> list[list[tuple[int, int]]]:
    """Where each thread that is compiling has got to. A backward pass compiles on its own."""
    stacks = (list(traceback.walk_stack(top)) for top in sys._current_frames().values())
    return [
        [(id(frame), line) for frame, line in stack]
        for stack in stacks
        if any(frame.f_globals.get("__name__") in _COMPILER for frame, _ in stack)
    ]


def verdict(cause: str, answers: list[Answer], hosts: Sequence[str]) -> str:
    """One line that names the ranks at fault, then the stacks, the rarest first."""
    silent = set(range(len(hosts))) - {answer.rank for answer in answers}
    suspects = _suspects(answers)
    if silent:
        finding = f"No answer from {name_ranks(silent, hosts)}: dead, frozen or cut off."
    elif any(answer.error for answer in answers):
        finding = ""  # The cause names the rank that failed first.
    elif len(suspects) < len(answers):
        names = name_ranks((answer.rank for answer in suspects), hosts)
        finding = f"The others are waiting for {names}, in phase '{suspects[0].phase}'."
    else:
        finding = "No rank stands out. If this phase is just slow, raise hang_timeout."
    places = defaultdict(list)
    for answer in sorted(answers):
        places[answer.phase, answer.stack].append(answer)
    lines = [f"{finding} {cause}".strip()]
    for group in sorted(places.values(), key=len)[:_STACKS_SHOWN]:
        names, first = name_ranks((answer.rank for answer in group), hosts), group[0]
        lines.append(f"Stack of {names}, in phase '{first.phase}':")
        lines.append(f"{first.stack}{first.error}".rstrip())
    return "\n".join(lines)


class Watchdog:
    """Within its block, ends the process with `exit_code` if the job stops making progress.

    Just before that, `on_failure` gets the report, on another thread. The report's first line
    stands alone. The stacks follow on rank 0 and on the rank that called the roll.
    """

    def __init__(
        self, world: World, timeout_seconds: float, on_failure: Callable[[str], None]
    ) -> None:
        self._world = world
        self._timeout_seconds = timeout_seconds
        self._on_failure = on_failure
        self._poll_seconds = max(0.5, world.size / _QUERIES_PER_SECOND)
        self._worked_at = self._shared_at = float("-inf")  # Long work, on any rank; on this one.
        self._work_seen = 0
        self._compiler_at: object = []
        self._roll_call_seconds = _SECONDS_TO_ANSWER + 2 * self._poll_seconds
        self._last = (0, "start", time.monotonic())
        self._cause: str | None = None
        self._error: BaseException | None = None
        self._report: str | None = None
        self.exit_code = 1  # That of the error which the report is about.
        self._wake, self._reported, self._closed = (threading.Event() for _ in range(3))
        # Two threads, because a call to a store whose host is frozen may never return.
        self._threads = [
            threading.Thread(target=work, name="watchdog", daemon=True)
            for work in (self._watch, self._listen)
        ]

    def __enter__(self) -> "Watchdog":
        self._watched = threading.get_ident()
        # A client serves one call at a time, and others use theirs for long waits.
        self._store = dist.PrefixStore("watchdog", self._world.store.clone())  # type: ignore[attr-defined]
        self.beat("start")
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._wake.set()
        for thread in self._threads:
            thread.join(2.0)
        faulthandler.cancel_dump_traceback_later()

    def beat(self, phase: str) -> None:
        """Note that this rank has got somewhere, and what it does next."""
        self._last = (self._last[0] + 1, phase, time.monotonic())

    def all_ranks_failed(self) -> bool:
        """After an expected error: whether all ranks have one, and so can still act together."""
        self.beat("failing")
        deadline = time.monotonic() + _SECONDS_TO_MEET_AN_ERROR
        with suppress(RuntimeError):
            self._store.add("failed", 1)
            while time.monotonic() < deadline:
                if self._store.add("failed", 0) == self._world.size:
                    self._world.any(False)  # Rank 0 may hold the store, which others still ask.
                    return True
                time.sleep(self._poll_seconds / 20)
        return False

    def explain(self, error: BaseException) -> str:
        """Call the roll after an error that not all ranks met. That ends those who wait for us."""
        self._error = error
        if isinstance(error, OlmoResumeError):
            self.exit_code = error.exit_code
            return self._call_roll(f"{self._name}: {error}")
        cause = f"{self._name} failed in phase '{self._last[1]}' ({_summary(error)})."
        return self._call_roll(cause)

    @property
    def _name(self) -> str:
        return f"Rank {self._world.rank} on {self._world.hosts[self._world.rank]}"

    def _watch(self) -> None:
        patience_seconds = self._timeout_seconds + 2 * self._roll_call_seconds + _SECONDS_TO_EXIT
        while not self._closed.wait(min(0.5, self._timeout_seconds / 4)):
            # This timer needs no interpreter lock, so it also ends a rank that hangs holding it.
            faulthandler.dump_traceback_later(min(patience_seconds, 1e9), exit=True, file=2)
            beaten_at = max(self._last[2], self._worked_at, activity.last())
            if self._error is not None:
                return  # The watched thread is reporting it.
            if self._report is not None:
                self._fail(self._report)
            elif time.monotonic() - beaten_at > self._timeout_seconds:
                stall = f"No progress for {self._timeout_seconds:g} s (hang_timeout)."
                self._fail(self._call_roll(stall))

    def _fail(self, report: str) -> None:
        # The pause lets the others read the verdict from a store that may live in this process.
        if self._closed.wait(1.0) or self._error is not None:
            return
        try:
            self._on_failure(report)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(self.exit_code)  # The watched thread is in a call that nothing can interrupt.

    def _call_roll(self, cause: str) -> str:
        self._cause = cause
        self._wake.set()
        if not self._threads[1].is_alive() and not self._reported.is_set():  # After the block.
            threading.Thread(target=self._listen, name="watchdog", daemon=True).start()
        self._reported.wait(self._roll_call_seconds + 3.0)
        return self._report or redact(
            f"No answer from the job's store, which {name_ranks([0], self._world.hosts)} or its "
            f"launcher keeps: dead, frozen or cut off. {cause}\n{self._name} is at:\n"
            + self._answer().stack.rstrip()
        )

    def _listen(self) -> None:
        # Losing the store is no failure in itself: the run may be in its last save.
        with suppress(RuntimeError):
            while self._cause is None and not self._store.check(["called"]):
                self._wake.wait(self._poll_seconds)
                if self._closed.is_set():
                    return
                if time.monotonic() - self._last[2] > self._timeout_seconds / 4:
                    self._share_work()
            self._report = self._take_part()
        self._reported.set()

    def _share_work(self) -> None:
        before, self._compiler_at = self._compiler_at, _compiler_positions()
        if self._compiler_at != before:
            activity.note()
        news = activity.last() > max(self._shared_at, self._last[2])
        self._shared_at = activity.last()
        if (count := self._store.add("work", int(news))) != self._work_seen:
            self._work_seen, self._worked_at = count, time.monotonic()

    def _take_part(self) -> str:
        store, hosts = self._store, self._world.hosts
        calling = self._cause is not None and store.add("called", 1) == 1
        store.append("answers", json.dumps(self._answer()) + "\n")  # type: ignore[attr-defined]
        store.add("answered", 1)
        if calling:
            deadline = time.monotonic() + self._roll_call_seconds
            while store.add("answered", 0) < len(hosts) and time.monotonic() < deadline:
                time.sleep(0.05)
            answers = [Answer(*json.loads(line)) for line in store.get("answers").splitlines()]
            expected = isinstance(self._error, OlmoResumeError)  # Its message needs no stacks.
            report = str(self._cause) if expected else verdict(str(self._cause), answers, hosts)
            if self._error and not expected and (own := _own_traceback(self._error)):
                report = f"{self._cause}\n{own.rstrip()}"  # The other ranks only waited for it.
            culprit = _culprit(answers, len(hosts), self._world.rank)
            store.set("verdict", json.dumps([redact(report), self.exit_code, culprit]))
        store.wait(["verdict"], timedelta(seconds=2 * self._roll_call_seconds))
        report, self.exit_code, culprit = json.loads(store.get("verdict"))
        if culprit is not None:
            attempt.report_culprit(culprit)
        if self._world.rank == 0 and len(hosts) > 1 and not attempt.current():
            time.sleep(0.5)  # As in `_fail`.
        return report if calling or self._world.rank == 0 else report.partition("\n")[0]

    def _answer(self) -> Answer:
        if self._error is not None:
            frames = traceback.extract_tb(self._error.__traceback__)
        else:
            frames = traceback.extract_stack(sys._current_frames().get(self._watched))
        return Answer(
            self._world.rank,
            *self._last[:2],
            stack="".join(
                f"  {frame.filename}:{frame.lineno} in {frame.name}\n"
                for frame in frames[-_FRAMES_SHOWN:]
            ),
            in_collective=bool(frames) and "/distributed/" in frames[-1].filename,
            error="" if self._error is None else _summary(self._error),
        )
