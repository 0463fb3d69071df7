"""A job's first writes to the run's folders, and its `start`, `resume` and `change` events."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.config import config_to_yaml
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.launch import attempt
from olmo_resume.resume import find
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.decide import aside_name
from olmo_resume.resume.folder import copies
from olmo_resume.resume.folder.decisions import write_decisions
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.plan import ResumePlan
from olmo_resume.resume.selfcheck import SelfCheck, as_change
from olmo_resume.resume.steering import Rollback
from olmo_resume.runs import history

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TakeOver:
    """Its methods are collective."""

    folder: RunFolder
    plan: ResumePlan
    catalog: Catalog
    self_check: SelfCheck
    time_ns: int
    step: int
    environment: Mapping[str, Any]
    data_fingerprint: str
    microbatch_size: int
    rollbacks: list[Rollback]

    def run(self, *, emptied: bool = False) -> None:
        """Set aside what is not on the plan's branch. `emptied`: no checkpoint will be left."""
        folder = self.folder
        recorder = self.folder.recorder
        plan = self.plan.folder
        kept = self.step if plan.continues else -1
        name = aside_name(self.time_ns, kept)
        aside = folder.path / history.ABANDONED / name
        if plan.new and plan.continues:
            copies.leave_the_originals_wandb_run(folder, plan.branch)
        # A restart that finds its job in the status goes on from the newest checkpoint. Until the
        # user's choice of another is on the disk, that would be the old history's.
        job = {"job": find.job_digest(folder.config)}
        is_chosen = any(record.gives_up_to is None for record in plan.new)
        folder.open(plan.run_id, **({} if is_chosen else job))
        if emptied:
            recorder.status_fields["set_aside"] = str(aside)
        recorder.status("running", self.step, None)
        write_decisions(folder, self.rollbacks)
        abandoned = folder.switch(plan.run_id, plan.branch, plan.new, kept, name)
        attempt.report_began(self.step)
        if is_chosen:
            recorder.status_fields |= job
            recorder.status("running", self.step, None)
        if abandoned:
            log.info("What came later is set aside in %s.", aside)
        if plan.continues:
            folder.fetch_rows(plan.run_id, self.step, from_remote=not self.catalog.outage)
        # A start from this file must not inherit what was accepted for this job.
        strict = replace(folder.config.checkpoint, on_mismatch="stop")
        stated = replace(self.plan.stage.spelt_out, checkpoint=strict)
        folder.write("config.yaml", config_to_yaml(stated))
        self._record_start()
        if continuation := self.plan.continuation:
            self._record_resume(continuation, abandoned=name if abandoned else None)
            self._record_changes(continuation)
        recorder.release()

    def record_refusal(self, continuation: Continuation) -> None:
        """Only the events and the status are written, so the next start meets the same check."""
        folder, plan = self.folder, self.plan.folder
        is_ours = (plan.continues and not plan.new) or not self.catalog.current
        if is_ours and plan.writes == "now" and not folder.config.dry_run:
            folder.open(plan.run_id, job=find.job_digest(folder.config))
            self._record_start()
            self._record_resume(continuation, abandoned=None)
            folder.recorder.release()

    def _record_start(self) -> None:
        world, plan = self.folder.world, self.plan
        self.folder.recorder.event(
            "start",
            self.step,
            ranks=world.size,
            environment=self.environment,
            nodes=[node for node in world.gather(world.leads_node and self._node()) if node],
            run_id=plan.folder.run_id,
            data=self.data_fingerprint,
            microbatch_size=self.microbatch_size,
            job_ns=self.time_ns,
            branch=plan.folder.branch,
            reason=plan.reason,
            **plan.stage.event_fields,
        )

    def _node(self) -> dict[str, object]:
        world = self.folder.world
        own = dict(self.environment) | describe_environment(world.device)  # Devices may differ.
        return own | {"host": world.hosts[world.rank], "ranks": world.nodes.count(world.node)}

    def _record_resume(self, continuation: Continuation, *, abandoned: str | None) -> None:
        saved = continuation.saved
        self.folder.recorder.event(
            "resume",
            self.step,
            checkpoint=saved.location,
            save_id=saved.head and saved.head.save_id,
            exact=self.self_check.exact,
            reasons=continuation.reasons,
            abandoned=abandoned,
            operational_changes=continuation.operational,
        )

    def _record_changes(self, continuation: Continuation) -> None:
        if not continuation.branches:
            return
        changes = [each._asdict() for each in (*continuation.changes, *continuation.file_changes)]
        for key, value in continuation.pending_one_shots.items():
            changes.append({"key": key, "old": None, "new": value, "kind": "one_shot"})
        if continuation.accepted:
            changes.append(as_change(continuation.accepted))
        self.folder.recorder.event("change", self.step, changes=changes)
