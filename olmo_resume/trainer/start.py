"""The start of a job: find, plan, load, check, and take the folder over."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from olmo_resume.checkpoint.memory.source import IN_MEMORY
from olmo_resume.checkpoint.source import Source
from olmo_resume.errors import TrainingError
from olmo_resume.launch.left_out import NodeLeftOut
from olmo_resume.resume import announce, find
from olmo_resume.resume.code import describe_code
from olmo_resume.resume.compare import Candidate
from olmo_resume.resume.decide import choose
from olmo_resume.resume.folder import copies, logs, rollback_target
from olmo_resume.resume.folder.decisions import DECISIONS
from olmo_resume.resume.folder.take_over import TakeOver
from olmo_resume.resume.plan import (
    CheckpointPlacement,
    Kind,
    ResumePlan,
    plan_fresh_start,
    plan_resume,
)
from olmo_resume.resume.repair import hold_back_changes, trust_at_start
from olmo_resume.resume.selfcheck import earlier_rows
from olmo_resume.trainer.audit.repair import WrongRanks
from olmo_resume.trainer.candidate import candidate_of, read_saved
from olmo_resume.trainer.job import Job
from olmo_resume.trainer.preflight.checks import Preflight
from olmo_resume.trainer.switch import begin_branch, from_checkpoint, from_new_weights, switch

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Resumed:
    plan: ResumePlan
    source: Source
    candidate: Candidate
    placement: CheckpointPlacement
    digests: dict[str, str]  # Of the state as it was loaded.


class Start:
    """Making one looks at the run's folders. Its methods are collective."""

    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.folder.config
        self._preflight = Preflight(job)
        self._preflight.before_planning()
        self._catalog, self._context = find.scan_folders(job.folder)

    def run(self) -> ResumePlan:
        """Make the job ready to step. If the run is done, nothing is built and nothing written."""
        job, folder = self._job, self._job.folder
        choice = choose(self._catalog, self._config, self._context)
        if (remote := job.store.remote) and not self._config.dry_run:
            remote.send_logs = partial(logs.upload, folder.path, remote.url, (DECISIONS,))
        attempt = partial(self._resume_from, by_name=choice.by_name)
        resumed = find.load_choice(folder, self._catalog, choice, attempt)
        plan = resumed.plan if resumed else self._begin()
        if resumed and not choice.by_name and self._context.load_path_is == "elsewhere":
            announce.unused_load_path(self._config, resumed.source.location)
        if plan.kind is Kind.DONE:
            log.info(
                "The run ended at step %d, so there is nothing to do.", job.state.progress.step
            )
            return plan

        job.state = replace(job.state, code=job.world.on_rank_zero(self._describe_code))
        forecasts = self._preflight.before_training(plan, resumed.source if resumed else None)
        self._announce(plan)
        job.auditor.begin(trust_at_start(self._catalog, plan, job.state.progress.step))
        if resumed:
            plan = self._check(resumed)
        if plan.kind is Kind.BRANCH:
            job.auditor.note_change()
        if continuation := plan.continuation:
            announce.changes(continuation)
            job.self_check.begin(job.state.progress.step, unchanged=not plan.reasons)
        if plan.folder.new:
            copies.refuse_the_originals_uploads(folder)
        job.state = replace(job.state, run_id=plan.folder.run_id)
        job.store.branch = plan.folder.branch
        announce.mixture(forecasts, job.recorder.warn)
        if not self._config.dry_run:
            self._take_over(plan)
        return plan

    def _begin(self) -> ResumePlan:
        plan = plan_fresh_start(self._catalog, self._context, self._job.first_stage)
        self._preflight.before_building()

        def load(job: Job) -> None:
            self._preflight.before_loading()
            from_new_weights(job)

        switch(self._job, plan.stage, load)
        return plan

    def _resume_from(self, source: Source, *, by_name: bool) -> _Resumed:
        """Plan, and then load. If the checkpoint proves damaged, the next comes here too."""
        job = self._job
        catalog = self._catalog
        context = self._context
        saved = read_saved(job, source)
        placement = find.placement_of(saved, job.folder, catalog, context, by_name=by_name)
        is_same_run = catalog.run_id is not None and saved.run_id == catalog.run_id
        own = placement.place == "inside" or is_same_run
        job.began_with = candidate = candidate_of(job, source, saved, own=own)
        plan = plan_resume(catalog, context, candidate, placement)
        hold_back_changes(catalog, plan, by_name=by_name)

        def load(job: Job) -> dict[str, str]:
            assert plan.continuation is not None
            self._preflight.before_loading()
            return from_checkpoint(job, source=source, continuation=plan.continuation)

        if plan.kind is Kind.DONE:
            assert saved.progress is not None
            job.state, digests = job.state.at(saved.progress), {}
        else:
            self._preflight.before_building()
            digests = switch(job, plan.stage, load)
        if plan.kind in (Kind.CONTINUE, Kind.BRANCH):
            job.state.parts.evaluation.unfinished = saved.unfinished_evaluation
        return _Resumed(
            plan=plan, source=source, candidate=candidate, placement=placement, digests=digests
        )

    def _describe_code(self) -> dict[str, dict[str, str]]:
        """Only after the build is a custom dataset's module sure to be imported."""
        callbacks = self._job.state.parts.callbacks
        steers = [each.changes_training or each.may_change_training for each in callbacks]
        return describe_code(self._job.trainer.config, steers)

    def _announce(self, plan: ResumePlan) -> None:
        job, timetable = self._job, self._job.timetable
        place = announce.place(
            timetable.next_start, last_step=timetable.last_step, instances=timetable.instances
        )
        announce.start(plan, place, ranks=job.world.size, warn=job.recorder.warn)

    def _check(self, resumed: _Resumed) -> ResumePlan:
        """Refuse a resume that is not the run it continues, or make a branch of it."""
        job = self._job
        plan = resumed.plan
        check = self._job.self_check
        continuation = plan.continuation
        assert continuation is not None
        difference = check.examine(
            continuation,
            step=job.state.progress.step,
            loaded=resumed.digests,
            code=job.state.code,
            take_probe=partial(job.trainer.stepper.probe, job.timetable),
            portable=job.trainer.engine.plan.determinism == "portable",
        )
        if difference is None:
            if not plan.reasons:
                check.expected_rows = job.world.on_rank_zero(
                    lambda: earlier_rows(
                        continuation.saved, plan.folder, self._catalog, job.folder.path
                    )
                )
            return plan
        branched = plan_resume(
            self._catalog, self._context, resumed.candidate, resumed.placement, difference
        )
        # Such a start trains no step, or goes on where an earlier job accepted the same difference.
        only_scores = self._config.eval_on_load and self._config.stop_after == 0
        settled = only_scores or (branched.folder.continues and not branched.folder.new)
        if not (check.accepts or (settled and difference.cause not in resumed.digests)):
            try:
                raise check.refuse(difference)
            except (TrainingError, NodeLeftOut, WrongRanks):
                self._take_over_of(plan).record_refusal(continuation)
                raise
        hold_back_changes(self._catalog, branched, by_name=resumed.placement.by_name)
        check.accept(difference)
        assert branched.continuation is not None
        begin_branch(job, branched.continuation)
        return branched

    def _take_over_of(self, plan: ResumePlan) -> TakeOver:
        job = self._job
        return TakeOver(
            folder=job.folder,
            plan=plan,
            catalog=self._catalog,
            self_check=job.self_check,
            time_ns=self._context.time_ns,
            step=job.state.progress.step,
            environment=dict(job.environment),
            data_fingerprint=job.trainer.data.index.fingerprint,
            microbatch_size=job.state.steering.microbatch_size,
            rollbacks=[*job.state.steering.rollbacks, *plan.rollbacks_ahead],
        )

    def _take_over(self, plan: ResumePlan) -> None:
        """Now, or after the first step. Then see to the checkpoints that the folder must hold."""
        job = self._job
        folder = self._job.folder
        step = self._job.state.progress.step
        held = [checkpoint.step for checkpoint in self._catalog.current]
        keeps_one = plan.folder.continues and any(each <= step for each in held)
        # Until its first save, such a folder would pass for one that has never held a run.
        emptied = plan.kind is not Kind.FRESH and bool(held) and not keeps_one
        take_over = self._take_over_of(plan)
        if plan.folder.writes == "now":
            take_over.run(emptied=emptied)
        else:
            folder.pending = take_over.run
        job.state.steering.rollbacks = take_over.rollbacks  # The self-check's probe predates them.
        if ahead := plan.rollbacks_ahead:
            log.info("The rollback that was decided at step %d still holds.", ahead[-1]["onset"])

        saved = plan.continuation.saved if plan.continuation else None
        if saved and saved.run_id and plan.folder.continues and step in job.store.steps():
            job.checkpointer.saved = job.state.progress
        if not (folder.pending or (saved and saved.location == IN_MEMORY)):
            self._save_first(plan, emptied=emptied, in_folder=step in held)
        target = job.timetable.rollback_target
        if saved and target is not None and not (folder.pending and self._config.stop_after == 0):
            rollback_target.ensure(  # Last, so that no kill leaves an earlier step as the newest.
                folder,
                job.state.steering,
                step=step,
                target=target,
                run_id=job.state.run_id,
                saved_run_id=saved.run_id,
                beat=job.beat,
            )

    def _save_first(self, plan: ResumePlan, *, emptied: bool, in_folder: bool) -> None:
        job = self._job
        config = self._config
        step = self._job.state.progress.step
        saves_step_0 = not config.no_pre_train_checkpoint and config.save_num_checkpoints_to_keep
        # After a kill, a change would otherwise apply from an earlier checkpoint on.
        changed = plan.kind is Kind.BRANCH and plan.folder.continues and not in_folder
        wanted = (step == 0 and saves_step_0) or emptied or changed or config.spikes.goes_back
        if wanted and job.checkpointer.saved is None:
            job.checkpointer.save()
        if emptied:
            job.store.wait()
            del job.recorder.status_fields["set_aside"]
            job.recorder.status("running", step, None)
