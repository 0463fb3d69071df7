"""The callback that audits, and that knows how far the run's steps can be trusted."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from olmo_resume.data.loader import StepData
from olmo_resume.engine.measurement import Measurement
from olmo_resume.launch import attempt
from olmo_resume.launch.left_out import (
    FOLDER,
    NodeLeftOut,
    leave_out,
    left_out,
    node_name,
    record_of,
)
from olmo_resume.resume.compare import Difference
from olmo_resume.resume.repair import NODES, Trust
from olmo_resume.runs import history
from olmo_resume.trainer.audit.passes import Passes, Rota
from olmo_resume.trainer.audit.repair import StartAgain, WrongRanks, set_aside_unaudited
from olmo_resume.trainer.audit.schedule import Schedule
from olmo_resume.trainer.audit.slow import STEPS_TIMED, StepTimer
from olmo_resume.trainer.audit.vote import Finding, wrongly_accused
from olmo_resume.trainer.callbacks.base import Callback, Step, Verdict

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Job

log = logging.getLogger(__name__)

_RANKS_NAMED = 8
_IF_MEANT = "If your code is meant to give ranks other results, pass --audit.interval=null."
_CAUSES_IN_HARDWARE = ("forward", "gradient", "randomness", "hidden state")


class Auditor(Callback):
    """It lasts as long as the job, and does nothing until `begin`. Its methods are collective."""

    def __init__(self, job: "Job", environment: Mapping[str, Any]) -> None:
        """`environment` is this rank's own."""
        self._job = job
        self._model_of_device = f"{environment['device']} {environment.get('instructions', '')}"
        self._devices: list[str] = []  # Each rank's model,
        self._nodes: list[str] = []  # and its node's name.
        self._is_on = self._audits_next_step = self._has_trained = False
        self._audited = 0  # The last step after which every rank passed,
        self._audited_before = 0  # and the one before it.
        self._has_checkpoint = False  # From the last such step or before it.
        self._earlier_nodes = frozenset[str]()  # Those of the job that this one goes on from.
        self._is_inherited = False  # They trained steps that no audit has followed yet.
        self._timer = StepTimer()
        self._named_slow = set[int]()

    def begin(self, trust: Trust) -> None:
        """The state is loaded, and the folder has not been taken over."""
        job, config = self._job, self._job.trainer.config
        if config.audit.interval is None or config.determinism == "off" or job.world.size == 1:
            return
        found = job.world.gather((self._model_of_device, node_name()))
        self._devices = [each[0] for each in found]
        self._nodes = [each[1] for each in found]
        self._is_on, self._has_checkpoint = True, trust.has_checkpoint
        self._trust_up_to(trust.audited_step)
        self._audited_before = trust.audited_step
        self._earlier_nodes = trust.nodes
        self._is_inherited = trust.audited_step < job.state.progress.step
        if not self._rota.compares_any:
            log.info("There are no audits: no two ranks of one device model can do the same work.")
        known = {name for names in job.folder.on_each_disk(left_out) for name in names}
        for name in sorted(known.intersection(self._nodes)):  # Only `launch` can do without it.
            self._audits_next_step = True
            job.recorder.warn(
                "%s is in this job, though it was left out: see %s.",
                name,
                record_of(job.folder.path, name),
            )

    def note_change(self) -> None:
        """Of settings, at the start. With an audit soon, a repair has no more than it to repeat."""
        self._audits_next_step |= self._is_inherited

    def on_start(self, number: int) -> None:
        job, gone = self._job, self._nodes_gone
        if self._is_inherited and gone:
            detail = (
                f"{', '.join(gone)} left the job before an audit of steps {self._audited + 1} to "
                f"{number}, so no audit covers that work"
            )
            log.info("%s.", detail)
            job.recorder.event("audit", number, result="not covered", nodes=gone, detail=detail)

    def before_step(self, number: int) -> None:
        if self._is_on and self._an_audit_is_near(number):
            self._timer.start()

    def review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        self._timer.stop()
        return Verdict.UPDATE, measured

    def after_step(self, step: Step) -> None:
        self._has_trained = True
        if self._is_on and (self._audits_next_step or self._is_due(step.number)):
            self.audit()

    def close(self) -> None:
        self._timer.stop()

    def before_checkpoint(self) -> None:
        """A repair needs one to return to, so the first that the folder gets is audited."""
        if not self._has_checkpoint and self._audited < self._step:
            self.audit()

    def after_checkpoint(self) -> None:
        self._has_checkpoint = True

    def before_ending(self, *, finished: bool) -> None:
        """The next job may have other hardware, so only this one can answer for its steps."""
        has_trained = self._has_trained or attempt.trained_before()
        if self._audited < self._step and (has_trained or finished):
            self.audit()

    def after_going_back(self) -> None:
        if self._is_on:
            self._trust_up_to(min(self._audited, self._step))

    @property
    def record(self) -> dict[str, list[str]]:
        """For a checkpoint's environment. Not collective."""
        earlier = self._earlier_nodes if self._is_inherited else frozenset()
        return {NODES: sorted(earlier.union(self._nodes))} if self._is_on else {}

    def rule_out_hardware(self, difference: Difference) -> str:
        """Before a self-check refuses. Raise if hardware is the cause, or return advice."""
        job = self._job
        if not self._is_on or difference.cause not in _CAUSES_IN_HARDWARE:
            return ""
        self._check()
        if not (job.recorder.is_open and self._is_on):
            return ""
        # A step's row is compared after its audit, which says nothing of nodes that have gone.
        sound = self._audited if self._audited < difference.step else self._audited_before
        if (gone := self._nodes_gone) and not job.state.code:  # No other cause is left.
            detail = (
                f"Step {difference.step} had other bits when {', '.join(gone)} was in the job, "
                "and the ranks that remain agree with each other"
            )
            undone = set_aside_unaudited(job, sound)
            self._report("failed", detail, nodes=gone, **undone)
            raise StartAgain
        if not (self._is_inherited or gone):
            return ""
        return (
            f"If the last job's hardware may have been wrong, name a checkpoint up to step "
            f"{sound}, its last audit, as --load_path, without try_load_latest_save. "
        )

    def audit(self) -> None:
        """Trust the steps so far, or end the job's ranks with those since the last audit undone."""
        if not self._is_on:
            return
        with self._job.stopwatch.timing("audit"):
            has_passed = self._check()
            self._name_straggler()
        self._audits_next_step = self._is_inherited = False
        if self._is_on:
            self._audited_before = self._audited
            self._trust_up_to(self._step)
        if has_passed:
            self._job.recorder.status_fields["audited_step"] = self._step
            log.info("The audit after step %d found no rank wrong.", self._step)

    def _check(self) -> bool:
        """Whether ranks were compared. It raises if some are wrong."""
        job = self._job
        stepper = self._job.trainer.stepper
        rota = self._rota
        if not rota.compares_any:
            return False
        self._timer.stop()
        job.beat("audit")
        data = stepper.last_measured or stepper.read(job.timetable)
        job.world.raise_first(stepper.error)
        size, scale = job.state.steering.microbatch_size, stepper.loss_scale
        with job.users.unseen():
            passes = Passes(stepper.engine, rota, data, microbatch_size=size, loss_scale=scale)
            if (finding := passes.find()) is None:
                return True
            stepper.engine.require_intact()  # Damaged weights would mislead a whole replica.
            if passes.any_repeats(finding):
                self._accuse(finding)
        self._is_on, job.store.audited = False, None
        self._report(
            "not repeatable",
            "No rank gives the same bits twice for one microbatch, so the cause is the code and "
            "not the hardware. This job has no more audits, and a resume will not be exact. "
            "`olmo-resume verify` with this config looks for the cause",
        )
        return False

    def _accuse(self, finding: Finding) -> NoReturn:
        job, ranks = self._job, finding.ranks
        nodes = sorted({self._nodes[rank] for rank in ranks})
        names, fields = self._describe(ranks)
        detail = f"The audit after step {self._step} found that {names} gave other bits than "
        if finding.is_decided:
            detail += "the other ranks for the same work"
        else:
            detail += "each other for the same work, and there are too few ranks to say which erred"
        # First, or a kill would leave the spoiled steps with no rank to show it.
        undone = set_aside_unaudited(job, self._audited) if job.recorder.is_open else {}
        result = "failed" if finding.is_decided else "undecided"
        job.recorder.event("audit", self._step, result=result, detail=detail, **fields, **undone)
        message = f"{detail}. "
        if undone:
            message += (
                f"The steps after {self._audited} are set aside, and the next start that resumes "
                "the run trains them again. "
            )
        if not finding.is_decided and len(nodes) > 1:
            raise WrongRanks(
                f"{message}Start it on other nodes, or on more, so that a third rank decides. "
                f"{_IF_MEANT}"
            )
        if sound := job.world.on_rank_zero(lambda: wrongly_accused(self._audit_events())):
            raise WrongRanks(
                f"{message}The same ranks have now differed on {', '.join(sound)} in turn, so the "
                "cause is most likely code that goes by a rank's number. Mend that, and remove "
                f"those nodes' files from {job.folder.path / FOLDER}. {_IF_MEANT}"
            )
        for name in nodes:
            job.folder.on_each_disk(lambda path, name=name: leave_out(path, name, detail))  # type: ignore[misc]
        records = " and ".join(str(record_of(job.folder.path, name)) for name in nodes)
        advice = "The job goes on" if attempt.current() else "Start it"
        raise NodeLeftOut(
            f"{message}{advice} without {', '.join(nodes)}. Once that is mended, remove {records}."
            + ("" if finding.is_decided else f" {_IF_MEANT}")
        )

    def _audit_events(self) -> list[dict[str, Any]]:
        events = history.read_events(self._job.folder.path)
        return [event for event in events if event["event"] == "audit"]

    def _name_straggler(self) -> None:
        found = self._timer.find_straggler(self._job.world)
        if found and found.rank not in self._named_slow:
            self._named_slow.add(found.rank)
            name, fields = self._describe([found.rank])
            detail = (
                f"The slowest in each of the last {STEPS_TIMED} steps was {name}. The others "
                f"waited at least {found.seconds:.3g} s for it, or {found.share:.0%} of a step"
            )
            self._report("slow", detail, **fields)

    def _describe(self, ranks: Sequence[int]) -> tuple[str, dict[str, Any]]:
        """These ranks in words, and as an event's fields."""
        world = self._job.world
        devices = world.gather(self._device)
        names = []
        for rank in ranks[:_RANKS_NAMED]:
            host, node = world.hosts[rank], self._nodes[rank]
            place = host if node == host else f"node {node} of {host}"
            names.append(f"rank {rank} on {place} ({devices[rank]})")
        more = [f"{len(ranks) - _RANKS_NAMED} more"] if ranks[_RANKS_NAMED:] else []
        return " and ".join(names + more), {
            "ranks": list(ranks),
            "hosts": [world.hosts[rank] for rank in ranks],
            "devices": [devices[rank] for rank in ranks],
            "nodes": sorted({self._nodes[rank] for rank in ranks}),
        }

    @cached_property
    def _device(self) -> str:
        """A GPU's number depends on CUDA_VISIBLE_DEVICES, and its id does not."""
        if (device := self._job.world.device).type != "cuda":
            return str(device)
        found = torch.cuda.get_device_properties(device)
        return f"{device}, {found.name}, GPU-{found.uuid}"

    def _report(self, result: str, detail: str, **fields: Any) -> None:
        self._job.recorder.event("audit", self._step, result=result, detail=detail, **fields)
        self._job.recorder.warn("%s.", detail)

    def _trust_up_to(self, step: int) -> None:
        self._audited = self._job.store.audited = step

    @property
    def _step(self) -> int:
        return self._job.state.progress.step

    @property
    def _nodes_gone(self) -> list[str]:
        return sorted(self._earlier_nodes.difference(self._nodes))

    @property
    def _rota(self) -> Rota:
        return Rota(self._job.trainer.engine.plan.layout, self._devices)

    @property
    def _schedule(self) -> Schedule:
        job, config = self._job, self._job.trainer.config
        count = -(-config.global_train_batch_size // job.state.steering.microbatch_size)
        rounds = job.trainer.engine.model.assignment.rounds(count * config.context_parallel, 0)
        return Schedule(
            config=config,
            rounds_of_step=sum(1 for _ in rounds),
            rounds_of_audit=len(self._rota.shifts_for(2)),
        )

    def _is_due(self, step: int) -> bool:
        return self._schedule.is_due(step, last_audited=self._audited)

    def _an_audit_is_near(self, step: int) -> bool:
        job = self._job
        schedule = self._schedule
        steps = range(step, step + STEPS_TIMED)
        if job.timetable.last_step in steps or (job.trainer.config.stop_at or 0) in steps:
            return True
        return any(schedule.is_due(each, last_audited=self._audited) for each in steps)
