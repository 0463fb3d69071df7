"""A run's history as a tree of branches, and which checkpoints lie on its current one. Pure."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from olmo_resume.checkpoint.manifest import Head, checksum

MAIN = "main"  # The branch on which every run begins. It has no record.
EVERY_RUN = "all"
_FILE_NAME = re.compile(
    r"([0-9]{1,19})_after_(-1|[0-9]{1,18})_of_([0-9a-f]{16}|all)_(\w[\w.+-]*?)"
    r"(?:\+(\w+)\+(\w*)\+([0-9]{1,18}|chosen))?"
)


@cache
def run_tag(run_id: str | None) -> str:
    """Any run id, in a form that fits in a file's name."""
    return checksum((run_id or "").encode(errors="replace"))


class Branch(NamedTuple):
    """A branch shares its parent's steps up to `step`, and has its own from there.

    The record is all in the name of an empty file. So it appears whole, and the records of
    several disks are merged by listing them.
    """

    time_ns: int
    step: int  # -1 where the run starts over.
    run: str  # A `run_tag`. EVERY_RUN sets aside all that any run saved before this time.
    name: str  # Of the folder in `abandoned/` for what it leaves behind.
    parent: str | None = None  # If it names none, it is the run's branch before this one.
    # A digest of the changes of settings and the rollbacks that it trains under. It is empty where
    # a branch only returns to those that the checkpoint of `step` was trained under.
    recipe: str = ""
    # None if the user chose the checkpoint to go on from. Otherwise a rollback or a change of
    # settings began the branch, and it gives up its parent's steps only as far as this one.
    gives_up_to: int | None = None

    @property
    def id(self) -> str:
        return checksum(f"{self.time_ns}/{self.step}/{self.run}".encode())

    @property
    def turn(self) -> tuple[int, int | str]:
        """Two jobs that make the same change at the same step are on the same history."""
        return self.step, self.time_ns if self.gives_up_to is None else self.recipe

    @property
    def file_name(self) -> str:
        name = f"{self.time_ns}_after_{self.step}_of_{self.run}_{self.name}"
        limit = "chosen" if self.gives_up_to is None else self.gives_up_to
        return name if self.parent is None else f"{name}+{self.parent}+{self.recipe}+{limit}"


def parse_branch(file_name: str) -> Branch | None:
    if not (match := _FILE_NAME.fullmatch(file_name)):
        return None
    time_ns, step, run, name, parent, recipe, limit = match.groups("")
    gives_up_to = int(limit) if limit.isdigit() else None
    return Branch(int(time_ns), int(step), run, name, parent or None, recipe, gives_up_to)


class Tree:
    """The branches of the runs in one folder. `heads` are the checkpoints that are known of."""

    def __init__(self, branches: Iterable[Branch], heads: Iterable[Head] = ()) -> None:
        self.branches = sorted(branches, key=lambda branch: (branch.time_ns, branch.file_name))
        self._heads = set(heads)
        self._overwrites = [branch for branch in self.branches if branch.run == EVERY_RUN]
        self._paths: dict[str, list[Branch]] = {MAIN: []}  # The turns that lead to each branch.
        self._choices: dict[str, Branch | None] = {MAIN: None}  # The last that the user chose.
        self._records = {branch.id: branch for branch in self.branches}
        self._tips: dict[str, tuple[str, list[Head]]] = {}
        self._labels: dict[Head, str] = {}
        self._shared: dict[tuple[str, str], float] = {}
        newest: dict[str, str] = {}
        for branch in self.branches:
            key, parent = branch.id, self.known(branch.parent or newest.get(branch.run))
            path = [each for each in self._paths[parent] if each.step < branch.step]
            choice = branch if branch.gives_up_to is None else self._choices[parent]
            if choice and all(each.time_ns != choice.time_ns for each in path):
                path.append(choice._replace(step=branch.step))  # Going further back keeps it.
            if branch is not choice and branch.recipe:
                path.append(branch)
            self._paths[key], self._choices[key] = path, choice
            newest[branch.run] = key

    def known(self, branch: str | None) -> str:
        """A branch whose record is not here, as in a checkpoint copied alone, counts as MAIN."""
        return branch if branch in self._paths else MAIN

    def record(self, branch: str) -> Branch | None:
        return self._records.get(branch)

    def newest_at(self, run: str, time_ns: float) -> str:
        earlier = (b.id for b in reversed(self.branches) if b.run == run and b.time_ns < time_ns)
        return next(earlier, MAIN)

    def branch_of(self, head: Head) -> str:
        """A checkpoint that names no known branch is on the newest of its time."""
        if head.branch in self._paths:
            return head.branch
        if head not in self._labels:
            self._labels[head] = self.newest_at(run_tag(head.run_id), head.saved_ns)
        return self._labels[head]

    def shared_steps(self, a: str, b: str) -> float:
        """The last step that two branches of one run have in common."""
        if (a, b) not in self._shared:
            apart = self._turns(a) ^ self._turns(b)
            self._shared[a, b] = min((step for step, _ in apart), default=math.inf)
        return self._shared[a, b]

    def _turns(self, branch: str) -> set[tuple[int, int | str]]:
        return {each.turn for each in self._paths[self.known(branch)]}

    def lies_on(self, head: Head, branch: str) -> bool:
        shared = self.shared_steps(self.branch_of(head), branch)
        return head.step <= shared and self._overwrite(head, branch) is None

    def _overwrite(self, head: Head, branch: str) -> Branch | None:
        """The start with save_overwrite that set this aside, unless the user has since returned."""
        choice = self._choices[self.known(branch)]
        since = max(head.saved_ns, choice.time_ns if choice and choice.parent else 0)
        return next((each for each in self._overwrites if each.time_ns > since), None)

    def tip(self, run_id: str | None) -> str:
        """The run's current branch."""
        return self._find_tip(run_tag(run_id))[0]

    def rivals(self, run_id: str | None) -> list[Head]:
        """Checkpoints that nobody gave up, though they are not on the current branch.

        They come of two jobs that went different ways, each unable to see the other's saves.
        """
        return self._find_tip(run_tag(run_id))[1]

    def is_current(self, head: Head | None) -> bool:
        """One with no readable head counts, so that its damage is met and reported."""
        return head is None or self.lies_on(head, self.tip(head.run_id))

    def _find_tip(self, run: str) -> tuple[str, list[Head]]:
        """The user's last choice overrules all before it. Of the branches that grew from that
        choice, the tip is the newest that holds every checkpoint which was not given up."""
        if run not in self._tips:
            own = [branch for branch in self.branches if branch.run == run]
            choice = next((b for b in reversed(own) if b.gives_up_to is None), None)
            grown = [b for b in own if b is not choice and self._choices[b.id] is choice]
            firsts: dict[frozenset, str] = {}  # A job that repeats a turn makes no newer branch.
            for key in (choice.id if choice else MAIN, *(each.id for each in grown)):
                firsts.setdefault(frozenset(self._turns(key)), key)
            family = list(firsts.values())
            wanted = [
                head
                for head in self._heads
                if run_tag(head.run_id) == run
                and any(self.lies_on(head, branch) for branch in family)
                and not any(self._gives_up(branch, head) for branch in grown)
            ]
            whole = (b for b in reversed(family) if all(self.lies_on(h, b) for h in wanted))
            tip = next(whole, family[-1])
            self._tips[run] = tip, [head for head in wanted if not self.lies_on(head, tip)]
        return self._tips[run]

    def _gives_up(self, branch: Branch, head: Head) -> bool:
        within = branch.step < head.step <= (branch.gives_up_to or 0)
        return within and self.lies_on(head, branch.parent or MAIN)

    def left_by(self, head: Head, branch: str) -> Branch | None:
        """The turn that takes `branch` away from this checkpoint, or None if it lies on it."""
        if self.lies_on(head, branch):
            return None
        theirs = self.branch_of(head)
        apart = (
            each for each in self._paths[self.known(branch)] if each.turn not in self._turns(theirs)
        )
        return self._overwrite(head, branch) or next(apart, None) or self._paths[theirs][-1]
