"""A run's checkpoints, as the trainer sees them. Methods are collective unless they say not."""

import logging
import math
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint import folder as folders
from olmo_resume.checkpoint.layout import Cut, Listing
from olmo_resume.checkpoint.nodes import Disks, find_disks
from olmo_resume.checkpoint.restore import (
    Candidate,
    Catalog,
    Restored,
    catalog_of,
    restore_first_good,
    survey,
)
from olmo_resume.checkpoint.saver import Saver
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, StorageError
from olmo_resume.storage.files import is_url, redact

log = logging.getLogger(__name__)
T = TypeVar("T")

_SECONDS_TO_SEND_A_CUT = 10.0


class Notice(NamedTuple):
    event: str
    step: int
    fields: dict[str, Any]


class CheckpointStore:
    """Constructing it writes and removes nothing."""

    def __init__(self, config: TrainConfig, world: World) -> None:
        self._config, self._world = config, world
        self._folder = Path(blobs.plain(config.save_folder))
        self._url = blobs.plain(config.remote_save_folder) if config.remote_save_folder else None
        self._pooled = config.checkpoint.node_local
        self._token = world.broadcast(uuid.uuid4().hex)
        self._clock_ns = 0
        self._notices: deque[Notice] = deque()
        self._uploaded: Listing | StorageError | None = None  # The remote's, or why it has none.
        self._saver: Saver | None = None
        self._resumed_here = False
        self._remote_is_foreign = False

    @property
    def error(self) -> OlmoResumeError | None:
        """The failure of a background save. Local."""
        return self._saver.error if self._saver else None

    def poll(self) -> list[Notice]:
        """What has finished since the last call. Local, and never waits."""
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def _notify(self, event: str, step: int, **fields: Any) -> None:
        self._notices.append(Notice(event, step, fields))

    def _now_ns(self) -> int:
        """A time that follows every save and cut seen so far, whatever the nodes' clocks say."""
        self._clock_ns = max(time.time_ns(), self._clock_ns + 1)
        return self._clock_ns

    def _catalog(self, *, remote_too: bool = True) -> Catalog:
        world, url = self._world, self._url
        listings = survey(world, self._pooled, lambda: layout.list_run(str(self._folder)))
        if url and remote_too and self._uploaded is None:
            try:
                self._uploaded = world.on_rank_zero(lambda: layout.list_run(url, uploaded=True))
            except StorageError as error:
                self._uploaded = error
                if world.rank == 0:
                    log.warning("Cannot list the checkpoints in remote_save_folder. %s", error)
        uploaded = self._uploaded if isinstance(self._uploaded, Listing) else None
        catalog = catalog_of(listings, self._pooled, uploaded)
        self._drop_other_runs(catalog)
        times = [c.head.saved_ns for c in catalog.candidates if c.head]
        self._clock_ns = max([self._clock_ns, *times, *(cut.time_ns for cut in catalog.cuts)])
        return catalog

    def _drop_other_runs(self, catalog: Catalog) -> None:
        """The local checkpoints say which run this is. Another run's uploads never stand in."""
        ours = {c.head.run_id for c in catalog.candidates if c.head and not c.uploaded}
        theirs = {c.head.run_id for c in catalog.candidates if c.head and c.uploaded} - ours
        if not ours or not theirs:
            return
        catalog.candidates = [
            c for c in catalog.candidates if not c.uploaded or (c.head and c.head.run_id in ours)
        ]
        if self._world.rank == 0 and not self._remote_is_foreign:
            log.warning(
                "%s holds another run's checkpoints, which are ignored. "
                "Give this run a remote_save_folder of its own.",
                redact(str(self._url)),
            )
        self._remote_is_foreign = True

    def _refuse_to_guess(self) -> None:
        if isinstance(self._uploaded, StorageError):
            raise StorageError(
                f"{self._folder} has no usable checkpoint, and {redact(str(self._url))} may have "
                f"one but cannot be reached. {self._uploaded}"
            )

    def steps(self) -> list[int]:
        """The steps of this run's checkpoints, local and remote, damaged ones included."""
        steps = sorted({candidate.step for candidate in self._catalog().candidates})
        if not steps and self._config.try_load_latest_save:
            self._refuse_to_guess()
        return steps

    def run_id(self) -> str | None:
        return next((c.head.run_id for c in self._catalog().candidates if c.head), None)

    def restore_newest(
        self, load: Callable[[Source], T], *, at_most: int | None = None
    ) -> T | None:
        """Load the newest good checkpoint. None means that there is none, good or bad."""
        self.wait()
        limit = math.inf if at_most is None else at_most
        candidates = [c for c in self._catalog().candidates if c.step <= limit]
        if not candidates:
            self._refuse_to_guess()
            return None
        try:
            return self._restore(candidates, load, own=True)
        except DamagedCheckpointError:
            self._refuse_to_guess()
            raise

    def restore(self, location: str, load: Callable[[Source], T]) -> T:
        """Load a checkpoint or `latest` link, or the newest good checkpoint of a run folder."""
        self.wait()
        location = blobs.plain(location)
        pooled = self._pooled and not is_url(location)
        own = Path(location).resolve() == self._folder.resolve()
        if all(self._world.gather(own)):
            catalog, own = self._catalog(), True
        else:
            listings = survey(
                self._world, pooled, lambda: layout.find(location, trust_link=not pooled)
            )
            catalog, own = catalog_of(listings, pooled), False
        if not catalog.candidates:
            if own:
                self._refuse_to_guess()
            raise layout.nothing_at(location)
        return self._restore(catalog.candidates[: 1 if catalog.named else None], load, own=own)

    def restore_beside(self, location: str, load: Callable[[Source], T], steps: range) -> T | None:
        """Load the newest good one of these steps, from the run folder at or around `location`."""
        self.wait()
        pooled = self._pooled and not is_url(location)
        listings = survey(self._world, pooled, lambda: layout.find_run(location))
        candidates = [c for c in catalog_of(listings, pooled).candidates if c.step in steps]
        return self._restore(candidates, load, own=False) if candidates else None

    def _restore(
        self, candidates: Sequence[Candidate], load: Callable[[Source], T], own: bool
    ) -> T:
        restored = restore_first_good(self._world, candidates, load, self._folder)
        step = restored.candidate.step
        for problem in restored.repaired:
            if self._world.rank == 0:
                log.warning("Another node's copy stands in for a damaged file. %s", problem)
            self._notify("damage", step, detail=problem, action="used a replica")
        moved = self._settle(restored) if own else {}
        for candidate, problem in restored.failed:
            place = moved.get(candidate.places[0].entry.location)
            action = f"moved to {place}" if place else "left in place"
            if self._world.rank == 0:
                log.warning("Fell back to step %d. Step %d is %s.", step, candidate.step, action)
            self._notify("damage", candidate.step, detail=problem, action=action, fell_back_to=step)
        self._resumed_here |= own
        return restored.value

    def _settle(self, restored: Restored[Any]) -> dict[str, str]:
        """Set damaged checkpoints aside, and finish a commit that only some nodes made.

        Only once a good one has loaded: a folder of damaged checkpoints must never look new.
        """
        head, moved = restored.manifest.head, {}
        draft = Path(layout.unpublished(str(self._folder), head))
        unfinished = self._pooled and any(self._world.gather(draft.is_dir()))
        if not restored.failed and not unfinished:
            return {}
        in_use = restored.candidate.places
        places = [p for c, _ in restored.failed if not c.uploaded for p in c.places]
        keeps_disk = self._world.rank in self._disks.keepers
        with self._world.together():
            if keeps_disk and self._folder.is_dir():
                for place in dict.fromkeys(places):
                    if place.rank == self._world.rank and place not in in_use:
                        path = Path(place.entry.location)
                        moved[str(path)] = str(
                            folders.move_aside(path, self._folder / layout.DAMAGED)
                        )
                if unfinished and draft.is_dir():
                    folders.publish(self._folder, head, restored.manifest.encode())
                folders.point_latest(self._folder)
        return moved

    def set_aside_after(self, step: int, name: str, run_id: str | None = None) -> None:
        """Abandon the checkpoints after `step`, wherever they are, to `abandoned/NAME`.

        `run_id` names the run that goes on from `step`, in case none of its checkpoints is in view.
        """
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise ValueError(f"{name!r} cannot name a folder")
        self.wait()
        catalog = self._catalog()
        later = [candidate for candidate in catalog.candidates if candidate.step > step]
        cuts, no_answer = set(catalog.cuts), isinstance(self._uploaded, StorageError)
        # An absent node, or a remote that did not answer, may hold checkpoints that we do not see.
        # Only save_overwrite gives leave to abandon those of a run that we do not know.
        unseen = self._pooled or no_answer or self._remote_is_foreign
        runs = {layout.run_tag(c.head.run_id) for c in catalog.candidates if c.head}
        if step >= 0 and run_id:
            runs.add(layout.run_tag(run_id))
        if step < 0 and unseen and self._config.save_overwrite:
            runs = {layout.EVERY_RUN}
        if later or unseen:
            now_ns = self._world.broadcast(self._now_ns())
            cuts.update(Cut(now_ns, step, run, name) for run in runs)
        if not cuts and not later:
            return
        self._clock_ns = max([self._clock_ns, *(cut.time_ns for cut in cuts)])
        if self._saver:
            self._saver.note_cuts(cuts)
        keeps_disk = self._world.rank in self._disks.keepers
        with self._world.together():
            if keeps_disk:
                folders.apply_cuts(self._folder, cuts)
                for entry in layout.scan(str(self._folder)):
                    if entry.step > step:  # It has no readable date, so no cut can judge it.
                        aside = self._folder / layout.ABANDONED / name
                        folders.move_aside(Path(entry.location), aside)
                folders.point_latest(self._folder)
        if (uploader := self._start_saver().uploader) and later:
            uploader.wait(_SECONDS_TO_SEND_A_CUT, cuts_only=True)

    @cached_property
    def _disks(self) -> Disks:
        if self._pooled and len(set(self._world.nodes)) > 1:
            return find_disks(self._world, self._folder, self._token)
        return Disks([list(range(self._world.size))])

    def _start_saver(self) -> Saver:
        if self._saver is None:
            world, disks, catalog = self._world, self._disks, self._catalog(remote_too=False)
            with world.together():
                if world.rank in disks.keepers:  # Tells a node that was away what was abandoned.
                    folders.apply_cuts(self._folder, catalog.cuts)
            self._saver = Saver(
                self._config, world, self._folder, self._url, disks, self._token, self._notify
            )
            if uploader := self._saver.uploader:  # An earlier job may have left uploads undone.
                here = [c.head for c in catalog.candidates if c.head and not c.uploaded]
                uploader.add(here, catalog.cuts, 0 if self._config.spikes.goes_back else None)
        return self._saver

    def save(
        self,
        description: Description,
        tensors: Mapping[str, Shard],
        rank_state: bytes,
        *,
        ephemeral: bool,
        protect_from: int | None = None,
    ) -> None:
        """Copy the state, and write it behind training unless checkpoint.async is off.

        Retention spares the newest checkpoint at or before `protect_from`, and all later ones.
        """
        self._start_saver().save(
            description,
            tensors,
            rank_state,
            ephemeral=ephemeral,
            protect_from=protect_from,
            saved_ns=self._now_ns(),
        )
        if isinstance(self._uploaded, Listing):
            self._uploaded = None  # Uploads will change it.
        if not self._config.checkpoint.background:
            self.wait()

    def wait(self) -> None:
        """Wait for the last commit, and raise its failure, once, on every rank."""
        if self._saver:
            self._saver.wait()

    def linger(self, seconds: float) -> None:
        """Give a save in progress this long to end. Local, for when the other ranks may be gone."""
        if self._saver:
            self._saver.linger(seconds)

    def close(self, seconds: float | None = None) -> None:
        """Wait for the last commit, and for uploads up to checkpoint.upload_timeout.

        With `seconds`, uploads get no longer than that, and what is unsent is only a warning.
        """
        try:
            self.wait()
            if self._url and (self._saver or self._resumed_here):
                self._start_saver().finish_uploads(seconds)
        finally:
            if self._saver:
                self._saver.stop()
