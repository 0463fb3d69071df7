"""Every checkpoint of a run in one list: of either format, on any disk or uploaded. Pure."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from olmo_resume.checkpoint.branches import Branch, Tree
from olmo_resume.checkpoint.manifest import Head

UNSHARDED = "-unsharded"
_ORDER = attrgetter("order")


@dataclass(frozen=True)
class Entry:
    """A checkpoint's folder. It has no head if its manifest is damaged or of a later version."""

    step: int
    location: str
    head: Head | None
    unreadable: bool = False  # It has no head because the disk failed, which is not damage.
    aside: bool = False  # It lies in `abandoned/`.

    @property
    def order(self) -> tuple[int, int]:
        return self.step, self.head.saved_ns if self.head else 0

    @property
    def unsharded(self) -> bool:
        return self.head.unsharded if self.head else self.location.endswith(UNSHARDED)


@dataclass
class Listing:
    """What one folder holds."""

    entries: list[Entry] = field(default_factory=list)
    branches: set[Branch] = field(default_factory=set)
    named: bool = False  # The user chose one checkpoint, so no other may stand in for it.

    def tree(self) -> Tree:
        return Tree(self.branches, (entry.head for entry in self.entries if entry.head))

    def on_history(self, *, unsharded: bool) -> list[Entry]:
        """The checkpoints of one format on the run's current branch, oldest first."""
        tree = self.tree()
        found = (e for e in self.entries if e.unsharded == unsharded and tree.is_current(e.head))
        return sorted(found, key=lambda entry: entry.order)

    @property
    def current(self) -> list[Entry]:
        return self.on_history(unsharded=False)


class Place(NamedTuple):
    rank: int  # The one that listed it, and so can read it.
    entry: Entry


@dataclass(eq=False)
class Checkpoint:
    """One save, and the folders that hold it: one for each node if it is `pooled`."""

    step: int
    head: Head | None
    unsharded: bool
    uploaded: bool
    pooled: bool
    places: list[Place] = field(default_factory=list)
    in_memory: bool = False  # A snapshot, which no folder holds.

    @property
    def location(self) -> str:
        return self.places[0].entry.location

    @property
    def order(self) -> tuple[int, bool, bool, bool, int, bool]:
        """One with no head counts as newer, so that its damage or later format is reported."""
        saved_ns = self.head.saved_ns if self.head else 0
        return (
            self.step,
            not self.unsharded,
            not self.head,
            self.in_memory,
            saved_ns,
            not self.uploaded,
        )


class Catalog:
    """Merges each rank's listing and the remote folder's. A branch known to one holds for all."""

    def __init__(
        self,
        listings: Sequence[Listing | None],
        uploaded: Listing | None = None,
        *,
        pooled: bool = False,  # Each node has its own disk.
        outage: str | None = None,  # Why the remote folder could not be listed.
    ) -> None:
        sources = [(rank, listing, False) for rank, listing in enumerate(listings) if listing]
        sources += [(0, uploaded, True)] if uploaded else []
        self.pooled, self.outage = pooled, outage
        self.named = any(listing.named for _, listing, _ in sources)
        found: dict[tuple, Checkpoint] = {}
        for rank, listing, is_upload in sources:
            on_nodes = pooled and not is_upload
            for entry in listing.entries:
                if not (on_nodes and entry.unsharded):  # Only one node could read it.
                    key = entry.step, entry.head, entry.unsharded, is_upload
                    checkpoint = found.setdefault(key, Checkpoint(*key, on_nodes))
                    checkpoint.places.append(Place(rank, entry))
        # Newest first, which is the order in which to try them.
        self.checkpoints = sorted(found.values(), key=_ORDER, reverse=True)
        self._join_broken(self.named and all(len(each.entries) <= 1 for _, each, _ in sources))
        branches = {branch for _, listing, _ in sources for branch in listing.branches}
        self.tree = Tree(branches, (c.head for c in self.checkpoints if c.head))
        self.current = [c for c in self.checkpoints if self.tree.is_current(c.head)]
        # The local checkpoints say which run this is. Another run's uploads never stand in.
        ours = {c.head.run_id for c in self.current if c.head and not c.uploaded}
        theirs = {c.head.run_id for c in self.current if c.head and c.uploaded} - ours
        self.remote_is_foreign = bool(ours and theirs)
        if self.remote_is_foreign:
            self.current = [
                c for c in self.current if not c.uploaded or (c.head and c.head.run_id in ours)
            ]

    def add_snapshot(self, head: Head, location: str) -> None:
        """Offer it among the checkpoints, if it is of the folders' run and current branch."""
        if self.run_id not in (None, head.run_id) or not self.tree.is_current(head):
            return
        snapshot = Checkpoint(
            step=head.step,
            head=head,
            unsharded=False,
            uploaded=False,
            pooled=False,
            places=[Place(0, Entry(head.step, location, head))],
            in_memory=True,
        )
        self.checkpoints = sorted([*self.checkpoints, snapshot], key=_ORDER, reverse=True)
        self.current = sorted([*self.current, snapshot], key=_ORDER, reverse=True)

    def _join_broken(self, all_one: bool) -> None:
        """A node with a broken manifest may still have good shards, and another a good manifest."""
        whole: dict[int | None, list[Checkpoint]] = defaultdict(list)
        for checkpoint in self.checkpoints:
            if checkpoint.pooled and checkpoint.head:
                whole[None if all_one else checkpoint.step].append(checkpoint)
        kept = []
        for checkpoint in self.checkpoints:
            is_broken = checkpoint.pooled and not checkpoint.head
            twins = whole[None if all_one else checkpoint.step] if is_broken else []
            for twin in twins:
                twin.places += checkpoint.places
            if not twins:
                kept.append(checkpoint)
        self.checkpoints = kept

    @property
    def run_id(self) -> str | None:
        return next((c.head.run_id for c in self.current if c.head), None)

    def leading_to(self, run_id: str | None, branch: str) -> list[Checkpoint]:
        """The checkpoints on one branch of one run, newest first."""
        return [
            c
            for c in self.checkpoints
            if not c.head or (c.head.run_id == run_id and self.tree.lies_on(c.head, branch))
        ]

    def parent_of(self, head: Head) -> Checkpoint | None:
        """The nearest earlier checkpoint whose steps lead to this one."""
        branch = self.tree.branch_of(head)
        first_earlier = bisect_right(self.checkpoints, -head.step, key=lambda each: -each.step)
        for place in range(first_earlier, len(self.checkpoints)):
            other = self.checkpoints[place].head
            if other and other.run_id == head.run_id and self.tree.lies_on(other, branch):
                return self.checkpoints[place]
        return None
