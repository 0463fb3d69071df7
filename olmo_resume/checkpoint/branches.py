"""A run's history as a tree of branches, and which checkpoints lie on its current one. Pure."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from olmo_resume.checkpoint.lineage import Lineage
from olmo_resume.checkpoint.manifest import Head, checksum

MAIN = "main"  # The branch on which every run begins. It has no record.
EVERY_RUN = "all"
_STEP, _TIME = attrgetter("step"), attrgetter("time_ns")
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


class _Standing(NamedTuple):
    """Where a run stands among its branches."""

    tip: str
    wanted: frozenset[Head]  # The checkpoints that nobody gave up.
    rivals: list[Head]


class Tree:
    """The branches of the runs in one folder. `heads` are the checkpoints that are known of."""

    def __init__(self, branches: Iterable[Branch], heads: Iterable[Head] = ()) -> None:
        self.branches = sorted(branches, key=lambda branch: (branch.time_ns, branch.file_name))
        self._heads: dict[str, list[Head]] = defaultdict(list)  # Each run's, by rising step.
        for head in sorted(set(heads), key=_STEP):
            self._heads[run_tag(head.run_id)].append(head)
        self._records: dict[str, Branch] = {}
        self._by_run: dict[str, list[Branch]] = defaultdict(list)  # Oldest first.
        self._lineages = {MAIN: Lineage[Branch]()}
        # For each branch, the user's last choice, and the step at which its lineage has that turn.
        self._choices: dict[str, Branch | None] = {MAIN: None}
        self._choice_steps: dict[str, float] = {MAIN: -math.inf}
        self._standings: dict[str, _Standing] = {}
        for branch in self.branches:
            self._add(branch)

    def _add(self, branch: Branch) -> None:
        key, step = branch.id, branch.step
        parent = self.known(branch.parent or self.newest_at(branch.run, math.inf))
        choice = branch if branch.gives_up_to is None else self._choices[parent]
        choice_step, records = self._choice_steps[parent], []
        if choice and (choice is branch or step <= choice_step):
            choice_step = step  # Going further back keeps it.
            records.append(choice._replace(step=step))
        if branch is not choice and branch.recipe:
            records.append(branch)
        lineage = self._lineages[parent].before(step)
        if records:
            lineage = lineage.then(step, {record.turn: record for record in records})
        self._records[key], self._lineages[key] = branch, lineage
        self._choices[key], self._choice_steps[key] = choice, choice_step
        self._by_run[branch.run].append(branch)

    def known(self, branch: str | None) -> str:
        """A branch whose record is not here, as in a checkpoint copied alone, counts as MAIN."""
        return branch if branch in self._lineages else MAIN

    def record(self, branch: str) -> Branch | None:
        return self._records.get(branch)

    def newest_at(self, run: str, time_ns: float) -> str:
        earlier = bisect_left(self._by_run[run], time_ns, key=_TIME)
        return self._by_run[run][earlier - 1].id if earlier else MAIN

    def branch_of(self, head: Head) -> str:
        """A checkpoint that names no known branch is on the newest of its time."""
        if head.branch in self._lineages:
            return head.branch
        return self.newest_at(run_tag(head.run_id), head.saved_ns)

    def _lineage(self, branch: str) -> Lineage[Branch]:
        return self._lineages[self.known(branch)]

    def _trained_under(self, head: Head) -> Lineage[Branch]:
        return self._lineage(self.branch_of(head)).before(head.step)

    def shared_steps(self, a: str, b: str) -> float:
        """The last step that two branches of one run have in common."""
        one = self._lineage(a)
        other = self._lineage(b)
        partings = filter(None, (one.leaving(other), other.leaving(one)))
        return min((parting.step for parting in partings), default=math.inf)

    def lies_on(self, head: Head, branch: str) -> bool:
        same_turns = self._lineage(branch).before(head.step).key == self._trained_under(head).key
        return same_turns and self._overwrite(head, branch) is None

    def _overwrite(self, head: Head, branch: str) -> Branch | None:
        """The start with save_overwrite that set this aside, unless the user has since returned."""
        choice, overwrites = self._choices[self.known(branch)], self._by_run[EVERY_RUN]
        since = max(head.saved_ns, choice.time_ns if choice and choice.parent else 0)
        first = bisect_right(overwrites, since, key=_TIME)
        return overwrites[first] if first < len(overwrites) else None

    def tip(self, run_id: str | None) -> str:
        """The run's current branch."""
        return self._standing(run_id).tip

    def rivals(self, run_id: str | None) -> list[Head]:
        """Checkpoints that nobody gave up, though they are not on the current branch.

        They come of two jobs that went different ways, each unable to see the other's saves.
        """
        return self._standing(run_id).rivals

    def is_wanted(self, head: Head) -> bool:
        """Whether nobody gave up this one of the tree's checkpoints. No other has a say in that."""
        return head in self._standing(head.run_id).wanted

    def is_current(self, head: Head | None) -> bool:
        """One with no readable head counts, so that its damage is met and reported."""
        return head is None or self.lies_on(head, self.tip(head.run_id))

    def _standing(self, run_id: str | None) -> _Standing:
        if (run := run_tag(run_id)) not in self._standings:
            self._standings[run] = self._find_tip(run)
        return self._standings[run]

    def _find_tip(self, run: str) -> _Standing:
        """The user's last choice overrules all before it. Of the branches that grew from that
        choice, the tip is the newest that holds every checkpoint which was not given up."""
        own, heads = self._by_run[run], self._heads[run]
        choice = next((b for b in reversed(own) if b.gives_up_to is None), None)
        grown = [b for b in own if b is not choice and self._choices[b.id] is choice]
        firsts: dict[int, str] = {}  # A job that repeats a turn makes no newer branch.
        for key in (choice.id if choice else MAIN, *(each.id for each in grown)):
            firsts.setdefault(self._lineages[key].key, key)
        family = list(firsts.values())
        given_up = {head for branch in grown for head in self._given_up_by(branch, heads)}
        wanted = [head for head in self._on_any(family, heads) if head not in given_up]
        tip = family[-1]
        if wanted:  # If any branch holds them all, so does each that holds the furthest.
            newest = next(b for b in reversed(family) if self.lies_on(wanted[-1], b))
            if all(self.lies_on(head, newest) for head in wanted):
                tip = newest
        rivals = [head for head in wanted if not self.lies_on(head, tip)]
        return _Standing(tip=tip, wanted=frozenset(wanted), rivals=rivals)

    def _on_any(self, family: list[str], heads: list[Head]) -> list[Head]:
        """The checkpoints that lie on one of these branches, which all grew from one choice."""
        last_steps: dict[int, float] = {}  # The last that any of them trains under each lineage.
        for branch in family:
            lineage, last_step = self._lineages[branch], math.inf
            while lineage.key not in last_steps:
                last_steps[lineage.key] = last_step
                lineage, last_step = lineage.earlier, lineage.step
            last_steps[lineage.key] = max(last_steps[lineage.key], last_step)
        return [
            head
            for head in heads
            if head.step <= last_steps.get(self._trained_under(head).key, -math.inf)
            and self._overwrite(head, family[0]) is None
        ]

    def _given_up_by(self, branch: Branch, heads: list[Head]) -> list[Head]:
        """`heads` come by rising step."""
        first = bisect_right(heads, branch.step, key=_STEP)
        stop = bisect_right(heads, branch.gives_up_to or 0, key=_STEP)
        return [head for head in heads[first:stop] if self.lies_on(head, branch.parent or MAIN)]

    def left_by(self, head: Head, branch: str) -> Branch | None:
        """The turn that takes `branch` away from this checkpoint, or None if it lies on it."""
        if self.lies_on(head, branch):
            return None
        if overwrite := self._overwrite(head, branch):
            return overwrite
        ours = self._lineage(branch)
        theirs = self._lineage(self.branch_of(head))
        apart = ours.leaving(theirs)
        while apart:
            shared = theirs.before(apart.step + 1).turns
            for turn, record in apart.turns.items():
                if turn not in shared:
                    return record
            apart = ours.from_step(apart.step + 1)
        return list(theirs.turns.values())[-1]
