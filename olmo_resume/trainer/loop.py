"""The training loop, which is the same for a fresh run and a resumed one."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from olmo_resume.config.in_force import in_words
from olmo_resume.data.loader import StepData
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.errors import TrainingError
from olmo_resume.launch import attempt
from olmo_resume.trainer.callbacks.base import Callback, Step, Verdict
from olmo_resume.trainer.job import Job
from olmo_resume.trainer.spikes.rollback import reload, roll_back
from olmo_resume.trainer.switch import from_memory, switch

log = logging.getLogger(__name__)

STOP_AT = "stop_at was reached"


class Ending(NamedTuple):
    state: str
    reason: str


class Loop:
    """Reads, steps and saves. Callbacks watch and ask; only the loop changes progress."""

    def __init__(self, job: Job) -> None:
        """The job has a trainer, and its state is loaded."""
        self._job, self._first_step = job, job.state.progress.step
        began = attempt.began()  # A recovery is no new job.
        self._jobs_first_step = began.step if began else self._first_step

    def train(self, *, saves_last: bool = True) -> Ending:
        """Step until there is a reason to end, and save the last step."""
        job = self._job
        self._start()
        while True:
            try:
                ending = self._step_until_the_end()
                if saves_last:
                    self._finish(ending)
                return ending
            except HardwareFault as fault:
                self._go_back(partial(reload, fault=fault))
                job.requests.agreed = None  # A callback may have judged a spoiled step.
                job.requests.share()

    def _step_until_the_end(self) -> Ending:
        job = self._job
        while (ending := self._ending()) is None:
            if job.trainer.stage.is_over(job.state.progress):
                self._begin_stage()
            for callback in self._callbacks:
                callback.before_step(job.state.progress.step + 1)
            with job.stopwatch.timing("data"):
                data = job.trainer.stepper.read(job.timetable)
            measured = job.trainer.stepper.measure(data, job.requests.vote)
            self._write_row()  # The last step's, whose digests have arrived by now.
            if measured.flagged:
                job.requests.share()
            verdict, measured = self._review(data, measured)
            if verdict is Verdict.ROLL_BACK:
                self._go_back(partial(roll_back, batch=data.start.next_batch))
            elif verdict is Verdict.SKIP_BATCH:
                self._skip(data)
            else:
                self._step(data, measured, update=verdict is Verdict.UPDATE)
                self._save_if_due()
        self._write_row()
        return ending

    def close(self) -> None:
        self._job.trainer.close()
        for callback in self._callbacks:
            callback.close()

    @property
    def _callbacks(self) -> Sequence[Callback]:
        return self._job.trainer.callbacks

    def _start(self) -> None:
        job = self._job
        if job.state.owes_evaluation:
            job.checkpointer.saved = None  # It says how far the evaluation had come.
        job.recorder.start(self._first_step, job.timetable.last_step)
        for callback in self._callbacks:
            callback.on_start(self._first_step)
        job.checkpointer.resume_clock()
        job.checkpointer.catch_up()
        job.requests.share()  # A signal may have come during start-up.

    def _finish(self, ending: Ending) -> None:
        """Audit and save the last step, and wait until it is on the disk."""
        job, request = self._job, self._job.requests.agreed
        job.auditor.before_ending(finished=ending.state == "finished")
        if request and ending.state == "paused":
            job.checkpointer.pause(asked=request.needs_disk)
        else:
            job.checkpointer.save_last(
                self._jobs_first_step,
                finished=ending.state == "finished",
                hurried=request is not None and not request.save_only,
                may_go_on=ending.state == "preempted",
            )
        if request and ending.state == "stopped" and job.recorder.is_open:
            # Before STOP is removed, or a launcher would answer a late failure by training on.
            job.recorder.status(ending.state, job.state.progress.step, ending.reason)
        job.requests.acknowledge()

    def _ending(self) -> Ending | None:
        job = self._job
        config, step, request = job.trainer.config, job.state.progress.step, job.requests.agreed
        if request and job.state.owes_evaluation:  # Even the last step needs another job then.
            return Ending(request.state, request.reason)
        if step >= job.timetable.last_step:
            return Ending("finished", "max_duration was reached")
        if config.stop_at is not None and step >= config.stop_at:
            return Ending("stopped", STOP_AT)
        if config.stop_at_epoch and job.timetable.next_start.epoch >= config.stop_at_epoch:
            return Ending("stopped", "stop_at_epoch was reached")
        if config.stop_after is not None and step >= self._jobs_first_step + config.stop_after:
            return Ending("stopped", "stop_after was reached")
        return Ending(request.state, request.reason) if request and not request.save_only else None

    def _begin_stage(self) -> None:
        self._write_row()
        job, step = self._job, self._job.state.progress.step
        stage = job.trainer.stage.for_step_after(job.state.progress)
        changes = stage.changes_since(job.trainer.stage)
        switch(job, stage, partial(from_memory, earlier=job.trainer.data.index))
        log.info("Stage %d begins after step %d: %s.", stage.number, step, in_words(changes))
        changed = [change._asdict() for change in changes]
        job.recorder.event("stage", step, **stage.event_fields, changes=changed)

    def _review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        """The first callback to object decides. No wrong rank may take the run back, or end it."""
        for callback in self._callbacks:
            try:
                verdict, measured = callback.review(data, measured)
            except TrainingError:
                self._job.auditor.audit()
                raise
            if verdict is Verdict.ROLL_BACK:
                self._job.auditor.audit()
            if verdict is not Verdict.UPDATE:
                return verdict, measured
        return Verdict.UPDATE, measured

    def _step(self, data: StepData, measured: Measurement, *, update: bool) -> None:
        job, timetable, dataset = self._job, self._job.timetable, self._job.trainer.data.dataset
        opened = job.trainer.stepper.complete(timetable, data, measured, update=update)
        job.recorder.open_row, job.state = opened, job.state.at(timetable.after(data.start))
        step = Step(
            number=job.state.progress.step,
            row=opened.row,
            logged=opened.logged,
            loss=measured.loss,
            grad_norm=measured.total_norm,
            tokens=job.state.progress.tokens,
            counts=measured.counts,
            peak_bytes=measured.peak_bytes,
            indices=data.indices,
            instance_losses=measured.instance_losses,
            input_ids=lambda: dataset.read(data.indices).input_ids,
        )
        for callback in self._callbacks:
            callback.after_step(step)
        job.requests.add(step.requests)

    def _save_if_due(self) -> None:
        job = self._job
        if self._ending() is None:
            if saves := job.checkpointer.due(asked=job.requests.agreed is not None):
                with job.stopwatch.timing("checkpoint"):
                    self._write_row()
                    for save in saves:
                        save()
            job.requests.acknowledge()
        job.checkpointer.record_notices()

    def _write_row(self) -> None:
        if (row := self._job.recorder.write_row()) is not None:
            for callback in self._callbacks:
                callback.after_row(row)

    def _skip(self, data: StepData) -> None:
        job, start = self._job, data.start
        job.recorder.event("skip", start.step, batches=[start.next_batch] * 2)
        log.info("Batch %d is still an outlier, and is skipped too.", start.next_batch)
        job.state = job.state.at(job.timetable.after_skipping(start, 1))

    def _go_back(self, load_earlier: Callable[[Job], None]) -> None:
        job, left = self._job, self._job.trainer.stage
        for callback in self._callbacks:
            callback.before_rollback()
        load_earlier(job)
        job.auditor.after_going_back()
        stage, step = job.trainer.stage, job.state.progress.step
        if stage.number != left.number:
            job.recorder.event("stage", step, **stage.event_fields)
        job.recorder.start(step, job.timetable.last_step)
