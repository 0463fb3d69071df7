"""Has the nodes share out the hashing of large files, and holds the run to what they find."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.hashes import remote_files
from olmo_resume.data.hashes.claims import (
    Claim,
    compare_copies,
    confirmed_in,
    copy_of,
    files_in,
    is_local,
    is_settled,
    with_hashes,
)
from olmo_resume.data.hashes.hasher import Hasher
from olmo_resume.data.hashes.ledger import read_ledger, write_ledger
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.distributed.world import World
from olmo_resume.errors import DataError
from olmo_resume.resume.data_change import HashComparison
from olmo_resume.runs.recorder import Recorder

log = logging.getLogger(__name__)

# A start waits so long for its hashes, if no node has more than so many bytes to read.
START_SECONDS, START_BYTES = 30.0, 8 << 30
END_SECONDS = 10.0  # A job that was not told to stop waits so long before its last save.


class _Job(NamedTuple):
    node: int
    size_bytes: int


class DataHashes:
    """Every rank knows every node's hashes. Methods are collective unless they say otherwise."""

    def __init__(self, world: World, recorder: Recorder, folder: Path, *, dry_run: bool) -> None:
        self._world = world
        self._recorder = recorder
        self._folder = folder
        self._writes, self._hasher = recorder.keeps_folder and not dry_run, Hasher()
        self.known: dict[str, str] = {}  # By copy.
        self._jobs: dict[str, _Job] = {}  # By copy, until its hash is known.
        self._claims: dict[str, Claim] = {}  # On this node's copies.
        self._awaited: dict[str, Claim] = {}  # Any node's new copies of what the run has read.
        self._doubts: list[str] = []
        self._accepts_changes = self._is_active = self._has_begun = False
        self._hashes_compared = 0  # How many were known when the nodes last compared theirs.

    @property
    def unconfirmed_since(self) -> int | None:
        """The step to go back to, should a hash that is under way show a change. Not collective."""
        steps = (claim.since or 0 for copy, claim in self._awaited.items() if copy in self._jobs)
        return min(steps, default=None)

    def doubts(self) -> list[str]:
        """Why the data cannot be called the checkpoint's yet. Not collective."""
        paths = [claim.path for copy, claim in self._awaited.items() if copy not in self.known]
        if not paths:
            return self._doubts
        return [*self._doubts, f"{len(paths):,} data file(s), such as {paths[0]}, must be hashed"]

    def compare(
        self,
        saved: DataIndex,
        now: DataIndex,
        arrays: Mapping[str, ArrayFile],
        step: int,
        location: str,
    ) -> HashComparison:
        """Compare with the checkpoint at `location`. A changed file gets its hash in `now`."""
        world = self._world
        if self._has_begun:  # A rollback loads what this job's start has vouched for.
            return HashComparison()
        if not world.any(not (is_settled(saved) and is_settled(now))):
            return HashComparison()
        self._read_ledgers(self._folder, Path(location).parent / self._folder.name)
        self.known |= confirmed_in(saved)
        found = compare_copies(saved, now, step, self.known)
        wanted = [*found.to_hash, *remote_files.worth_fetching(found)]
        if self._queue(wanted, arrays, only_if_quick=True):
            self._wait(START_SECONDS)
            found = compare_copies(saved, now, step, self.known)
        for file in files_in(now) if found.new_hashes else ():
            file["whole"] = found.new_hashes.get(copy_of(file), file["whole"])
        objections = world.on_rank_zero(lambda: remote_files.replaced(found, arrays))
        doubts = world.gather(found.doubts if world.leads_node else [])
        return HashComparison(
            claims=found.claims,
            earlier_hashes=found.earlier_hashes,
            objections=[*found.objections, *objections],
            doubts=next(filter(None, doubts), []),
        )

    def begin(
        self, indexes: Sequence[DataIndex], comparison: HashComparison, *, accepts_changes: bool
    ) -> None:
        """Start to hash the local files of these indexes, and refuse what is known to differ."""
        files = [file for index in indexes for file in files_in(index)]
        self._accepts_changes, self._doubts = accepts_changes, list(comparison.doubts)
        self._has_begun = True
        self._claims = {
            copy_of(file): Claim(file["path"], file["prepared"], None)
            for file in files
            if "prepared" in file and copy_of(file)
        } | dict(comparison.claims)
        self._is_active = self._world.any(not all(file["whole"] for file in files))
        if self._is_active:
            self._read_ledgers(self._folder)
            lacking = {copy_of(f): f for f in files if not f["whole"] and is_local(f)}
            claims = {copy: claim for copy, claim in self._claims.items() if copy in lacking}
            self._awaited = self._pooled({c: e for c, e in claims.items() if e.since is not None})
            order = sorted(lacking, key=lambda copy: copy not in self._awaited)
            self._queue([lacking[copy] for copy in order], {}, only_if_quick=False)
            if _is_quick(self._jobs):
                self._wait(START_SECONDS)
        read_whole = {copy_of(file): file["whole"] for file in files if file["whole"]}
        self._check_claims(self.known | read_whole)
        self._compare_nodes(indexes[0])

    def describe(self, index: DataIndex) -> DataIndex:
        """The index as a checkpoint holds it. It raises if a hash has shown a change."""
        if not self._is_active or not index.files:
            return index
        self._wait_and_check(0)
        self._compare_nodes(index)
        copies = {copy_of(file) for file in files_in(index) if not file["whole"]}
        waiting = {c: self._claims[c] for c in (copies & self._claims.keys()) - self.known.keys()}
        expected = {copy: claim.whole for copy, claim in waiting.items()}
        described = with_hashes(index, self.known | expected)
        unconfirmed = {copy: claim._asdict() for copy, claim in self._pooled(waiting).items()}
        return replace(described, unconfirmed=unconfirmed)

    def wait_briefly(self) -> None:
        """So that a short job's last checkpoint has the hashes that are nearly done."""
        self._wait_and_check(END_SECONDS)

    def confirm(self) -> None:
        """Wait for the hash of each copy that has taken the place of one which the run had read."""
        if self.unconfirmed_since is not None:
            log.info("Waiting for the hashes of the data files that have a new date.")
        while self.unconfirmed_since is not None:
            self.wait_briefly()

    def close(self) -> None:
        """Not collective."""
        self._hasher.close()

    def _queue(
        self, files: Sequence[IndexedFile], arrays: Mapping[str, ArrayFile], *, only_if_quick: bool
    ) -> bool:
        """Give each copy to the least busy of the nodes that see it. Say if any was given out."""
        world, taken = self._world, self.known.keys() | self._jobs.keys()
        own = {copy: file for file in files if (copy := copy_of(file)) not in taken}
        mine = {copy: ArrayFile.from_index(f["path"], f).size_bytes for copy, f in own.items()}
        seen_by: dict[str, list[_Job]] = {}
        for rank, sizes in enumerate(world.gather(mine if world.leads_node else {})):
            for copy, size_bytes in sizes.items():
                seen_by.setdefault(copy, []).append(_Job(world.nodes[rank], size_bytes))
        jobs, loads = {}, _loads(self._jobs)
        for copy, candidates in seen_by.items():
            job = jobs[copy] = min(candidates, key=lambda job: loads[job.node])
            loads[job.node] += job.size_bytes
        if only_if_quick and not _is_quick(jobs):
            return False
        self._jobs |= jobs
        for copy, file in own.items() if world.leads_node else ():
            if jobs[copy].node == world.node:
                array = arrays.get(file["path"]) or ArrayFile.from_index(file["path"], file)
                self._hasher.add(copy, array)
        return bool(jobs)

    def _wait(self, seconds: float) -> bool:
        """Take in what the nodes have hashed by then, and say if there is any."""
        if not self._jobs:
            return False
        self._hasher.wait(seconds)
        finished = self._pooled(self._hasher.take_finished())
        self._jobs = {copy: job for copy, job in self._jobs.items() if copy not in finished}
        self.known |= {copy: whole for copy, whole in finished.items() if whole}
        if finished and self._writes:
            write_ledger(self._folder, self.known)
        return bool(finished)

    def _wait_and_check(self, seconds: float) -> None:
        if self._wait(seconds):
            self._check_claims(self.known)

    def _check_claims(self, hashes: Mapping[str, str]) -> None:
        own = {c: e for c, e in self._claims.items() if hashes.get(c, e.whole) != e.whole}
        if not self._world.any(bool(own)):
            return
        broken = self._pooled(own)
        claim = min(broken.values(), key=lambda claim: claim.since or 0)
        more = f", as have {len(broken) - 1:,} more file(s)" if len(broken) > 1 else ""
        origin = "`prepare` wrote" if claim.since is None else "the run was trained on"
        problem = f"{claim.path} has the same length but other content than {origin}{more}"
        if claim.since is not None:
            self._recorder.event("data_changed", claim.since, detail=problem)
        if not self._accepts_changes:
            raise DataError(
                f"{problem}. Put the file back and run the same command, or pass "
                "--data.on_change=continue to go on with it as it is."
            )
        self._recorder.warn("%s. The run goes on with it, as data.on_change asks.", problem)
        self._claims = {copy: each for copy, each in self._claims.items() if copy not in broken}
        if any(each.since is not None for each in broken.values()):
            self._doubts.append(problem)

    def _compare_nodes(self, index: DataIndex) -> None:
        """Each may read copies of its own."""
        world = self._world
        if max(world.nodes) and len(self.known) > self._hashes_compared and index.files:
            self._hashes_compared, mine = len(self.known), with_hashes(index, self.known)
            refuse_other_data(world.broadcast(mine), mine if world.leads_node else None, world)

    def _read_ledgers(self, *folders: Path) -> None:
        mine: dict[str, str] = {}
        for folder in dict.fromkeys(folders) if self._recorder.keeps_folder else ():
            mine |= read_ledger(folder)
        self.known = self._pooled(mine) | self.known

    def _pooled(self, mine: Mapping[str, Any]) -> dict[str, Any]:
        return pooled(mine if self._world.leads_node else {}, self._world)


def pooled(mine: Mapping[Any, Any], world: World) -> dict[Any, Any]:
    return {key: value for share in world.gather(mine) for key, value in share.items()}


def refuse_other_data(first: DataIndex, mine: DataIndex | None, world: World) -> None:
    """`first` is what rank 0 sees, and `mine` is None on a rank that has not looked."""
    with world.raise_on_all_ranks():
        if mine and mine != first and (found := changes_between(first, mine).in_words):
            raise DataError(
                f"Rank {world.rank} on {world.hosts[world.rank]} sees other data than rank 0 on "
                f"{world.hosts[0]}: {'; '.join(found)}. Copy the same files to every node."
            )


def _loads(jobs: Mapping[str, _Job]) -> Counter[int]:
    """Each node's bytes."""
    loads = Counter[int]()
    for job in jobs.values():
        loads[job.node] += job.size_bytes
    return loads


def _is_quick(jobs: Mapping[str, _Job]) -> bool:
    return max(_loads(jobs).values(), default=0) <= START_BYTES
