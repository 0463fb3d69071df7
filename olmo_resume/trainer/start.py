"""The start of a job: find, decide, and then carry the plan out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.branches import run_tag
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.source import Source
from olmo_resume.config import TrainConfig, config_to_yaml
from olmo_resume.config.duration import parse_duration
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.world import World
from olmo_resume.optim.course import moves_the_schedule
from olmo_resume.resume import announce, find, one_shots
from olmo_resume.resume.code import describe_code
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.decide import Origin, Plan, Situation, aside_name, choose, decide
from olmo_resume.resume.folder import copies, logs, rollback_target
from olmo_resume.resume.folder.decisions import (
    DECISIONS,
    recipe_of,
    rollbacks_ahead,
    write_decisions,
)
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.selfcheck import Difference, SelfCheck, as_change, rows_to_expect
from olmo_resume.resume.steering import Rollback
from olmo_resume.runs import history
from olmo_resume.storage.files import is_url
from olmo_resume.trainer.data.edits import look_ahead
from olmo_resume.trainer.data.hashes import Comparison
from olmo_resume.trainer.preflight.schedule import (
    check_schedule,
    check_the_next_rate,
    spare_the_trunk,
)
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.state import Timetable, TrainState
from olmo_resume.trainer.switch import Beginning, Restorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    source: Source
    continuation: Continuation
    rollbacks_ahead: list[Rollback]
    origin: Origin
    plan: Plan
    digests: dict[str, str]  # Of the state as it was loaded.
    reschedules: bool  # The checkpoint's steps go on under another schedule.
    difference: Difference | None = None  # What the self-check found, if that is accepted.


@dataclass
class Start:
    config: TrainConfig  # As it was given, with all its stages.
    world: World
    state: TrainState
    timetable: Timetable
    folder: RunFolder
    restorer: Restorer
    checkpointer: Checkpointer
    self_check: SelfCheck
    check_meaning: Callable[[Source | None], None]

    def resume_or_begin(self) -> bool:
        """Make the run ready to step. False means that it had already ended, and is untouched."""
        config, folder, state = self.config, self.folder, self.state
        catalog, situation = find.survey(folder)
        choice = choose(catalog, config, situation)
        if (remote := folder.store.remote) and not config.dry_run:
            remote.send_logs = partial(logs.upload, folder.path, remote.url, (DECISIONS,))
        load = partial(self._load, catalog, situation, choice.by_name)
        resumed = find.load_choice(folder, catalog, choice, load)
        plan = resumed.plan if resumed else decide(catalog, config, situation, None)
        if plan.writes == "never":
            log.info("The run ended at step %d, so there is nothing to do.", state.progress.step)
            return False
        if resumed is None:
            self.restorer.begin_afresh()
        # Only now is a custom dataset's module sure to be imported.
        state.code = self.world.on_rank_zero(
            partial(describe_code, self.timetable.config, state.callbacks)
        )
        self.check_meaning(resumed.source if resumed else None)
        replaced = resumed.source.description if resumed and resumed.reschedules else None
        stages = self.restorer.stages
        stages.refuse_incomplete_sections(state.progress)
        check_schedule(self.timetable, stages.number, replaced, folder.recorder.warn)
        if resumed and not resumed.origin.restarts_count:
            stages.refuse_overruled_files()
            saved = resumed.source.description
            check_the_next_rate(self.timetable, stages.number, saved, resumed.continuation)
        outlook, data = look_ahead(self.timetable), self.restorer.data
        data.begin_hashing(resumed.continuation.data.hashes if resumed else Comparison())
        self.self_check.doubts.append(data.hashes.doubts)
        self.restorer.choose_microbatch_size()
        self.restorer.try_model()
        if resumed is None:
            announce.fresh_start(self.timetable, plan.reason)
        else:
            source, warn = resumed.source, folder.recorder.warn
            announce.resume(source, plan.reason, self.timetable, self.world.size, warn)
            resumed = self._check(catalog, situation, resumed)
            plan = resumed.plan
            announce.changes(source, resumed.continuation)
            self.self_check.begin(unchanged=not resumed.continuation.reasons)
        if plan.new:
            copies.refuse_the_originals_uploads(folder)
        state.run_id, folder.store.branch = plan.run_id, plan.branch
        announce.mixture(outlook, folder.recorder.warn)
        if not config.dry_run:
            self._apply(plan, catalog, situation.time_ns, resumed)
        return True

    def _load(
        self, catalog: Catalog, situation: Situation, by_name: bool, source: Source
    ) -> Resumed:
        """Decide what this checkpoint means, and load it. If it is damaged, another is tried."""
        saved, place = source.description, find.place_of(self.folder, catalog, source)
        same_run = catalog.run_id is not None and saved.run_id == catalog.run_id
        own = place == "inside" or same_run
        continuation = self.restorer.reconcile(source, own=own)
        self.restorer.began_with = Beginning(source.location, own)
        step, steering = saved.progress.step if saved.progress else 0, saved.parts.get("steering")
        made = steering["rollbacks"] if steering else []
        restarts = one_shots.restarts_the_count(continuation.acting)
        keys = [change.key for change in continuation.changes]
        ahead: list[Rollback] = []
        if place != "outside" and not restarts:
            ahead = rollbacks_ahead(self.folder, catalog, made, continuation.settings_digest, step)
        # Other files make another epoch, which the checkpoint's position does not count in.
        in_epochs = parse_duration(self.timetable.config.max_duration).unit == "epochs"
        extends = in_epochs and continuation.data.alters_training
        origin = Origin(
            *(source.location, step, saved.run_id, source.head, by_name, place),
            saved_recipe=recipe_of(steering["branch"] if steering else "", made),
            recipe=recipe_of(continuation.settings_digest, made + ahead),
            changed=continuation.branches,
            restarts_count=restarts,
            passed_over=source.passed_over,
            # Nodes may differ in run_name, and must still agree on the run's id.
            renamed=self.world.broadcast(saved.config.get("run_name") != self.config.run_name),
            ended=not (continuation.acting or extends) and self._has_ended(catalog, source, made),
        )
        if moves_the_schedule(self.timetable.config, keys) or "stages" in keys:
            spare_the_trunk(self.folder, catalog, origin, saved)
        plan = decide(catalog, self.config, situation, origin)
        digests = {} if plan.writes == "never" else self.restorer.restore(source, continuation)
        self.state.owes_evaluation = not restarts and "owes_evaluation" in saved.parts
        reschedules = not restarts and moves_the_schedule(self.timetable.config, keys)
        return Resumed(source, continuation, ahead, origin, plan, digests, reschedules)

    def _check(self, catalog: Catalog, situation: Situation, resumed: Resumed) -> Resumed:
        """Refuse a resume that is not the run it continues, or make a branch of it."""
        check, continuation, source = self.self_check, resumed.continuation, resumed.source
        unchanged = not continuation.reasons
        goes_on = not (resumed.origin.restarts_count or continuation.inherited)
        difference = check.examine(
            source.description.parts, resumed.digests, unchanged=unchanged, goes_on=goes_on
        )
        if difference is None:
            if unchanged:
                earlier_rows = partial(self._earlier_rows, resumed.plan, catalog, source)
                check.expected_rows = self.world.on_rank_zero(earlier_rows)
            return resumed
        branched = self._branch(catalog, situation, resumed, difference)
        # Such a start trains no step, or goes on where an earlier job accepted the same difference.
        only_scores = self.config.eval_on_load and self.config.stop_after == 0
        settled = only_scores or (branched.plan.continues and not branched.plan.new)
        if not (check.accepts or (settled and difference.cause not in resumed.digests)):
            error = check.refuse(difference)
            self._record_refusal(catalog, situation.time_ns, resumed)
            raise error
        check.accept(difference)
        self.state.begin_branch(branched.continuation.settings_digest)
        self.state.steering.acted = continuation.acting
        return branched

    def _branch(
        self, catalog: Catalog, situation: Situation, resumed: Resumed, difference: Difference
    ) -> Resumed:
        """The same start, with the difference taken as a changed setting would be."""
        origin, made = resumed.origin, self.state.steering.rollbacks
        digest = as_hex(resumed.continuation.settings_digest, origin.step, difference.found)
        ahead: list[Rollback] = []
        if origin.place != "outside" and not origin.restarts_count:
            ahead = rollbacks_ahead(self.folder, catalog, made, digest, origin.step)
        origin = replace(origin, recipe=recipe_of(digest, made + ahead), changed=True)
        return replace(
            resumed,
            continuation=replace(
                resumed.continuation, settings_digest=digest, accepted=difference.cause
            ),
            rollbacks_ahead=ahead,
            origin=origin,
            plan=decide(catalog, self.config, situation, origin),
            difference=difference,
        )

    def _record_refusal(self, catalog: Catalog, time_ns: int, resumed: Resumed) -> None:
        """Only the events and the status are written, so the next start meets the same check."""
        plan, step = resumed.plan, self.state.progress.step
        is_ours = (plan.continues and not plan.new) or not catalog.current
        if is_ours and plan.writes == "now" and not self.config.dry_run:
            self.folder.open(plan.run_id, job=find.job_digest(self.config))
            self._record_start(plan, time_ns, step, self.restorer.stages.fields)
            self._record_resume(resumed, step, None)
            self.folder.recorder.release()

    def _has_ended(self, catalog: Catalog, source: Source, rollbacks: list[Rollback]) -> bool:
        """Whether every disk says that the run ended here, and nothing more is asked of it."""
        config, progress = self.config, source.description.progress
        if progress is None or config.dry_run:
            return False
        unsharded = [checkpoint.step for checkpoint in catalog.current if checkpoint.unsharded]
        if config.force_save_unsharded and progress.step not in unsharded:
            return False
        self.state.progress, self.state.steering.rollbacks = progress, rollbacks
        finished = progress.step >= self.timetable.last_step
        if not finished and (config.stop_at is None or progress.step < config.stop_at):
            return False
        ending = "finished" if finished else "stopped", progress.step, None
        keys = "state", "step", "owes_evaluation"
        return all(tuple(map(status.get, keys)) == ending for status in self.folder.statuses())

    def _apply(self, plan: Plan, catalog: Catalog, time_ns: int, resumed: Resumed | None) -> None:
        config, folder, progress = self.config, self.folder, self.state.progress
        held = [checkpoint.step for checkpoint in catalog.current]
        # Until its first save, such a folder would pass for one that has never held a run.
        emptied = bool(resumed and held and not (plan.continues and min(held) <= progress.step))
        in_folder = progress.step in held
        stage = self.restorer.stages.fields
        take_over = partial(self._take_over, plan, catalog, time_ns, progress.step, stage, resumed)
        if plan.writes == "now":
            take_over(emptied=emptied)
        else:
            folder.pending = take_over
        if resumed:
            saved = resumed.source.description
            if ahead := resumed.rollbacks_ahead:  # After the self-check, whose probe predates them.
                self.state.steering.rollbacks = [*self.state.steering.rollbacks, *ahead]
                log.info(
                    "The rollback that was decided at step %d still holds.", ahead[-1]["onset"]
                )
            if plan.continues and saved.run_id and progress.step in folder.store.steps():
                self.checkpointer.saved = progress
        first = progress.step == 0 and not config.no_pre_train_checkpoint
        first = first and config.save_num_checkpoints_to_keep != 0
        # After a kill, the change would otherwise apply from an earlier checkpoint on.
        changed = resumed and resumed.continuation.branches and plan.continues
        wants_save = first or emptied or config.spikes.goes_back or (changed and not in_folder)
        if wants_save and self.checkpointer.saved is None and not folder.pending:
            self.checkpointer.save()
        if emptied and not folder.pending:
            folder.store.wait()
            del folder.recorder.status_fields["set_aside"]
            folder.recorder.status("running", progress.step, None)
        if resumed and not (folder.pending and config.stop_after == 0):
            # Last, so that no kill leaves an earlier step as the newest.
            engine, beat = self.restorer.engine, self.restorer.beat
            rollback_target.ensure(folder, engine, self.timetable, saved.run_id, beat)

    def _take_over(
        self,
        plan: Plan,
        catalog: Catalog,
        time_ns: int,
        step: int,
        stage: dict[str, Any],
        resumed: Resumed | None,
        emptied: bool = False,
    ) -> None:
        """From here on the folders are written to. What is not on the branch is set aside."""
        folder, recorder = self.folder, self.folder.recorder
        kept = step if plan.continues else -1
        name = aside_name(time_ns, kept)
        aside = folder.path / history.ABANDONED / name
        if plan.new and plan.continues:
            copies.leave_the_originals_wandb_run(folder, plan.branch)
        folder.open(plan.run_id, job=find.job_digest(self.config))
        if emptied:
            recorder.status_fields["set_aside"] = str(aside)
        recorder.status("running", step, None)
        if resumed and resumed.rollbacks_ahead:
            made = resumed.source.description.parts["steering"]["rollbacks"]
            write_decisions(folder, made + resumed.rollbacks_ahead)
        else:
            write_decisions(folder, self.state.steering.rollbacks)
        abandoned = folder.switch(plan.run_id, plan.branch, plan.new, kept, name)
        if abandoned:
            log.info("What came later is set aside in %s.", aside)
        if plan.continues:
            folder.fetch_rows(plan.run_id, step, from_remote=not catalog.outage)
        # A start from this file must not inherit what was accepted for this job.
        strict = replace(self.config.checkpoint, on_mismatch="stop")
        stated = replace(self.restorer.stages.spelt_out, checkpoint=strict)
        folder.write("config.yaml", config_to_yaml(stated))
        self._record_start(plan, time_ns, step, stage)
        if resumed:
            self._record_resume(resumed, step, name if abandoned else None)
            self._record_changes(resumed, step)
        recorder.release()

    def _record_start(self, plan: Plan, time_ns: int, step: int, stage: dict[str, Any]) -> None:
        world = self.world
        self.folder.recorder.event(
            "start",
            step,
            ranks=world.size,
            environment=self.restorer.environment,
            nodes=[node for node in world.gather(world.leads_node and self._node()) if node],
            run_id=plan.run_id,
            data=self.restorer.data.index.fingerprint,
            microbatch_size=self.state.steering.microbatch_size,
            job_ns=time_ns,
            branch=plan.branch,
            reason=plan.reason,
            **stage,
        )

    def _node(self) -> dict[str, object]:
        world = self.world
        ranks = world.nodes.count(world.node)
        own = self.restorer.environment | describe_environment(world.device)  # Devices may differ.
        return own | {"host": world.hosts[world.rank], "ranks": ranks}

    def _earlier_rows(
        self, plan: Plan, catalog: Catalog, source: Source
    ) -> dict[int, dict[str, object]]:
        """Rows to compare with, from this folder's log or from the one beside the checkpoint."""
        step, tree = self.state.progress.step, catalog.tree
        if not plan.continues:
            beside = Path(source.location).resolve().parent
            leads = not is_url(source.location) and find.log_leads_to(beside, source)
            return rows_to_expect(beside, step) if leads else {}
        # A new branch repeats the steps of the checkpoint's own, as far as the log is on that.
        branch = tree.branch_of(source.head) if plan.new and source.head else tree.tip(plan.run_id)
        theirs = logs.label_of(self.folder.path)
        last = logs.Label(run_tag(plan.run_id), branch).shared_steps(theirs, tree)
        return {at: row for at, row in rows_to_expect(self.folder.path, step).items() if at <= last}

    def _record_resume(self, resumed: Resumed, step: int, abandoned: str | None) -> None:
        source, continuation = resumed.source, resumed.continuation
        self.folder.recorder.event(
            "resume",
            step,
            checkpoint=source.location,
            save_id=source.head and source.head.save_id,
            exact=self.self_check.exact,
            reasons=continuation.reasons,
            abandoned=abandoned,
            operational_changes=continuation.operational,
        )

    def _record_changes(self, resumed: Resumed, step: int) -> None:
        continuation = resumed.continuation
        if continuation.branches:
            changes = [
                change._asdict() for change in (*continuation.changes, *continuation.data.settings)
            ]
            for key, value in continuation.acting.items():
                changes.append({"key": key, "old": None, "new": value, "kind": "one_shot"})
            changes += [as_change(resumed.difference)] if resumed.difference else []
            self.folder.recorder.event("change", step, changes=changes)
