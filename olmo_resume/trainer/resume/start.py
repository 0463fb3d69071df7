"""The start of a job: load or initialize, take over the folder, and say what this run is."""

import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from olmo_resume.checkpoint.source import Source
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.distributed.world import World
from olmo_resume.errors import CheckpointError
from olmo_resume.storage.files import is_url
from olmo_resume.tracking import history
from olmo_resume.trainer import unsharded
from olmo_resume.trainer.resume import announce, one_shots, origin, way_back
from olmo_resume.trainer.resume.folder import RunFolder
from olmo_resume.trainer.resume.reconcile import Terms
from olmo_resume.trainer.resume.restore import Restorer
from olmo_resume.trainer.resume.selfcheck import SelfCheck, rows_to_expect
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.decisions import adopt_decisions
from olmo_resume.trainer.state import Timetable, TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    source: Source
    terms: Terms
    continues_folder: bool  # The folder's checkpoints and log lead up to the source.
    digests: dict[str, str] | None  # None if the run is over, and so nothing was loaded.


@dataclass
class Start:
    config: TrainConfig
    world: World
    state: TrainState
    timetable: Timetable
    folder: RunFolder
    restorer: Restorer
    checkpointer: Checkpointer
    self_check: SelfCheck

    def resume_or_begin(self) -> bool:
        """Make the run ready to step. False means that it had already ended, and is untouched."""
        held_steps, held_id = self.folder.store.steps(), self.folder.store.run_id()

        def load(source: Source) -> Resumed:
            inside = origin.lies_in_folder(self.folder, source)
            own = inside or (held_id is not None and source.description.run_id == held_id)
            leads = inside or (
                own
                and self.world.on_rank_zero(lambda: origin.log_leads_to(self.folder.path, source))
            )
            if not own:
                self._refuse_if_expected()
            if not leads and not (own and origin.was_set_aside(self.folder, source)):
                origin.refuse_occupied_folder(self.folder, bool(held_steps), source)
            terms = self.restorer.terms(source, own=own)
            if inside and self._has_ended(source, terms):
                return Resumed(source, terms, True, None)
            continues = leads and not one_shots.restarts_the_count(terms.acting)
            return Resumed(source, terms, continues, self.restorer.restore(source, terms))

        resumed = origin.load_origin(self.folder, load)
        if resumed is None:
            origin.refuse_occupied_folder(self.folder, bool(held_steps), None)
            self._refuse_if_expected()
            self._refuse_interrupted_restart()
            self.restorer.begin_afresh()
        elif resumed.digests is None:
            log.info(
                "The run ended at step %d, so there is nothing to do.", self.state.progress.step
            )
            return False
        elif not one_shots.restarts_the_count(resumed.terms.acting):
            self.state.owes_evaluation = "owes_evaluation" in resumed.source.description.parts
        self.restorer.choose_microbatch_size()
        self.state.run_id = self.world.broadcast(self._choose_run_id(resumed, held_id))
        if resumed is None:
            announce.fresh_start(self.timetable)
        else:
            warn = self.folder.recorder.warn
            announce.resume(resumed.source, resumed.terms, self.timetable, self.world.size, warn)
        if not self.config.dry_run:
            self._take_over(resumed, held_steps)
        return True

    def _has_ended(self, source: Source, terms: Terms) -> bool:
        """Whether this is a run that ended, started again with nothing more asked of it."""
        progress, stop_at = source.description.progress, self.config.stop_at
        status = self.world.on_rank_zero(lambda: history.read_status(self.folder.path)) or {}
        if progress is None or terms.acting or self.config.dry_run or status.get("owes_evaluation"):
            return False
        if (
            self.config.force_save_unsharded
            and unsharded.newest(self.folder.path, self.world)[0] != progress.step
        ):
            return False
        self.state.progress = progress
        self.state.steering.rollbacks = source.description.parts.get("steering", {}).get(
            "rollbacks", []
        )
        if progress.step >= self.timetable.last_step:
            return (status.get("state"), status.get("step")) == ("finished", progress.step)
        asked_to_stop = stop_at is not None and progress.step >= stop_at
        return asked_to_stop and (status.get("state"), status.get("step")) == (
            "stopped",
            progress.step,
        )

    def _refuse_if_expected(self) -> None:
        """A launch script says so if the job has saved before. Then starting over is a fault."""
        if self.world.any(bool(os.environ.get("OLMO_RESUME_EXPECT_CHECKPOINT"))):
            raise CheckpointError(
                f"An earlier attempt of this job saved a checkpoint, but these nodes find none in "
                f"{self.folder.path}. Submit on the nodes that hold it, or `olmo-resume gather` it."
            )

    def _refuse_interrupted_restart(self) -> None:
        status = self.world.on_rank_zero(lambda: history.read_status(self.folder.path)) or {}
        if status.get("set_aside") and not self.config.save_overwrite:
            raise CheckpointError(
                f"{self.folder.path} was stopped while it was being restarted, and has no "
                "checkpoint yet. Pass --load_path with the one you meant. Its old ones are in "
                f"{status['set_aside']}."
            )

    def _choose_run_id(self, resumed: Resumed | None, held_id: str | None) -> str:
        """A run keeps its id, and so its W&B run, until it branches into another folder."""
        if resumed is not None:
            saved = resumed.source.description
            if resumed.continues_folder and (known := held_id or saved.run_id):
                return known
            same_name = saved.config.get("run_name") == self.config.run_name
            if saved.run_id and same_name and not resumed.terms.branches:
                return saved.run_id
        return uuid.uuid4().hex

    def _take_over(self, resumed: Resumed | None, held_steps: list[int]) -> None:
        """From here on the folder is written to. What does not lead to this state is set aside."""
        config, world, recorder = self.config, self.world, self.folder.recorder
        step = self.state.progress.step
        continues = resumed is not None and resumed.continues_folder
        exact = resumed is not None and not resumed.terms.reasons
        if resumed is not None and exact:
            self.self_check.expected_rows = world.on_rank_zero(lambda: self._earlier_rows(resumed))
        keep = step if continues else -1
        name = self.folder.branch_name(keep)
        recorder.open(self.state.run_id, job=origin.job_mark(config))
        # Until its first save, such a folder would pass for one that has never held a run.
        emptied = bool(held_steps) and min(held_steps) > keep
        if restarting := emptied and resumed is not None:
            recorder.status_fields["set_aside"] = str(self.folder.path / history.ABANDONED / name)
        recorder.status("running", step, None)
        self.folder.set_aside_checkpoints(keep, name, self.state.run_id)
        abandoned = self.folder.rewind_logs(keep, name)
        if abandoned:
            log.info(
                "What came later is set aside in %s.", self.folder.path / history.ABANDONED / name
            )
        self.folder.write_config()

        nodes = [node for node in world.gather(world.leads_node and self._node()) if node]
        recorder.event(
            "start",
            step,
            ranks=world.size,
            environment=self.restorer.environment,
            nodes=nodes,
            run_id=self.state.run_id,
            data=self.restorer.data.survey["fingerprint"],
            microbatch_size=self.state.steering.microbatch_size,
        )
        if resumed is not None:
            self._record(resumed, abandoned)
        # After the self-check, whose probe predates them.
        adopt_decisions(self.folder, self.state.steering, step, continues)
        if continues and resumed is not None and resumed.source.description.run_id:
            self.checkpointer.saved = (
                self.state.progress if step in self.folder.store.steps() else None
            )
        first = step == 0 and not config.no_pre_train_checkpoint
        first = first and config.save_num_checkpoints_to_keep != 0
        if self.checkpointer.saved is None and (first or restarting or config.spikes.goes_back):
            self.checkpointer.save()
        if restarting:
            self.folder.store.wait()
            del recorder.status_fields["set_aside"]
            recorder.status("running", step, None)
        if resumed is not None:  # Last, so that no kill leaves an earlier step as the newest.
            engine, earlier_id = self.restorer.engine, resumed.source.description.run_id
            way_back.secure(self.folder, engine, self.timetable, earlier_id, self.restorer.beat)

    def _node(self) -> dict[str, object]:
        world = self.world
        ranks = world.nodes.count(world.node)
        own = self.restorer.environment | describe_environment(world.device)  # Devices may differ.
        return own | {"host": world.hosts[world.rank], "ranks": ranks}

    def _earlier_rows(self, resumed: Resumed) -> dict[int, dict[str, object]]:
        """Rows to compare with, from this folder's log or from the one beside the checkpoint."""
        source, earlier = resumed.source, self.folder.path
        if not resumed.continues_folder:
            earlier = Path(source.location).resolve().parent
            if is_url(source.location) or not origin.log_leads_to(earlier, source):
                return {}
        return rows_to_expect(earlier, self.state.progress.step)

    def _record(self, resumed: Resumed, abandoned: str | None) -> None:
        source, terms, step = resumed.source, resumed.terms, self.state.progress.step
        self.folder.recorder.event(
            "resume",
            step,
            checkpoint=source.location,
            exact=not terms.reasons,
            reasons=terms.reasons,
            abandoned=abandoned,
            operational_changes=terms.operational,
        )
        if terms.branches:
            changes = [
                {"key": c.key, "old": c.old, "new": c.new, "kind": c.kind} for c in terms.changes
            ]
            for key, value in terms.acting.items():
                changes.append({"key": key, "old": None, "new": value, "kind": "one_shot"})
            self.folder.recorder.event("change", step, changes=changes)
        self.self_check.check_load(
            source.description.parts, resumed.digests or {}, not terms.reasons
        )
