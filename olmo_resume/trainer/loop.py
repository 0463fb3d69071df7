"""The training loop, which is the same for a fresh run and a resumed one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from olmo_resume.data.loader import StepData
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.engine.transformer import Measurement
from olmo_resume.resume.stages import Stages, in_words
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback, Step, Verdict
from olmo_resume.trainer.callbacks.speed import Stopwatch
from olmo_resume.trainer.data.edits import carry_over
from olmo_resume.trainer.requests import Requests
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.rollback import Rollbacks
from olmo_resume.trainer.state import Timetable, TrainState
from olmo_resume.trainer.step import Stepper

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    state: str
    reason: str


@dataclass
class Loop:
    """Reads, steps and saves. Callbacks watch and ask; only the loop changes progress."""

    state: TrainState
    timetable: Timetable
    stages: Stages
    stepper: Stepper
    checkpointer: Checkpointer
    rollbacks: Rollbacks
    requests: Requests
    recorder: Recorder
    stopwatch: Stopwatch
    callbacks: list[Callback]

    def train(self, *, saves_last: bool = True) -> Ending:
        """Step until there is a reason to end, and save the last step."""
        self._start()
        while True:
            try:
                ending = self._step_until_the_end()
                if saves_last:
                    self._finish(ending)
                return ending
            except HardwareFault as fault:
                self._go_back(partial(self.rollbacks.reload, fault))
                self.requests.agreed = None  # A callback may have judged a spoiled step.
                self.requests.share()

    def _step_until_the_end(self) -> Ending:
        while (ending := self._ending()) is None:
            if self.stages.is_due(self.state.progress):
                self._begin_stage()
            for callback in self.callbacks:
                callback.before_step(self.state.progress.step + 1)
            with self.stopwatch.timing("data"):
                data = self.stepper.read()
            measured = self.stepper.measure(data, self.requests.vote)
            self._write_row()  # The last step's, whose digests have arrived by now.
            if measured.flagged:
                self.requests.share()
            verdict, measured = self._review(data, measured)
            if verdict is Verdict.ROLL_BACK:
                self._go_back(partial(self.rollbacks.roll_back, data.start.next_batch))
            elif verdict is Verdict.SKIP_BATCH:
                self._skip(data)
            else:
                self._step(data, measured, update=verdict is Verdict.UPDATE)
                self._save_if_due()
        self._write_row()
        return ending

    def _finish(self, ending: Ending) -> None:
        """Save the last step, and wait until it is on the disk."""
        request, finished = self.requests.agreed, ending.state == "finished"
        hurried = request is not None and not request.save_only
        self.checkpointer.save_last(self._first_step, finished=finished, hurried=hurried)
        self.requests.acknowledge()

    def close(self) -> None:
        self.stepper.close()
        for callback in self.callbacks:
            callback.close()

    def _start(self) -> None:
        self._first_step = self.state.progress.step
        if self.state.owes_evaluation:
            self.checkpointer.saved = None  # It says how far the evaluation had come.
        self.recorder.start(self._first_step, self.timetable.last_step)
        for callback in self.callbacks:
            callback.on_start(self._first_step)
        self.checkpointer.start_clock()
        self.requests.share()  # A signal may have come during start-up.

    def _ending(self) -> Ending | None:
        config, step = self.timetable.config, self.state.progress.step
        request = self.requests.agreed
        if request and self.state.owes_evaluation:  # Even the last step needs another job then.
            return Ending(request.state, request.reason)
        if step >= self.timetable.last_step:
            return Ending("finished", "max_duration was reached")
        if config.stop_at is not None and step >= config.stop_at:
            return Ending("stopped", "stop_at was reached")
        if config.stop_after is not None and step >= self._first_step + config.stop_after:
            return Ending("stopped", "stop_after was reached")
        return Ending(request.state, request.reason) if request and not request.save_only else None

    def _begin_stage(self) -> None:
        self._write_row()
        stages, progress = self.stages, self.state.progress
        data, earlier = self.timetable.data, self.timetable.data.index
        changes = stages.begin(progress)
        carry_over(data, self.state, earlier)
        log.info(
            "Stage %d begins after step %d: %s.", stages.number, progress.step, in_words(changes)
        )
        changed = [change._asdict() for change in changes]
        self.recorder.event("stage", progress.step, **stages.fields, changes=changed)

    def _review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        """The first callback to object decides."""
        for callback in self.callbacks:
            verdict, measured = callback.review(data, measured)
            if verdict is not Verdict.UPDATE:
                return verdict, measured
        return Verdict.UPDATE, measured

    def _step(self, data: StepData, measured: Measurement, *, update: bool) -> None:
        opened = self.recorder.open_row = self.stepper.complete(data, measured, update=update)
        now = self.state.progress = self.timetable.after(data.start)
        step = Step(
            number=now.step,
            row=opened.row,
            logged=opened.logged,
            loss=measured.loss,
            grad_norm=measured.total_norm,
            tokens=now.tokens,
            counts=measured.counts,
            peak_bytes=measured.peak_bytes,
            indices=data.indices,
            instance_losses=measured.instance_losses,
            input_ids=lambda: self.stepper.data.dataset.read(data.indices).input_ids,
        )
        for callback in self.callbacks:
            callback.after_step(step)
        self.requests.add(step.requests)

    def _save_if_due(self) -> None:
        if self._ending() is None:
            if saves := self.checkpointer.due(asked=self.requests.agreed is not None):
                with self.stopwatch.timing("checkpoint"):
                    self._write_row()
                    for save in saves:
                        save()
            self.requests.acknowledge()
        self.checkpointer.record_notices()

    def _write_row(self) -> None:
        if (row := self.recorder.write_row()) is not None:
            for callback in self.callbacks:
                callback.after_row(row)

    def _skip(self, data: StepData) -> None:
        start = data.start
        self.recorder.event("skip", start.step, batches=[start.next_batch] * 2)
        log.info("Batch %d is still an outlier, and is skipped too.", start.next_batch)
        self.state.progress = self.timetable.after_skipping(start, 1)

    def _go_back(self, load_earlier: Callable[[], None]) -> None:
        for callback in self.callbacks:
            callback.before_rollback()
        stage = self.stages.number
        load_earlier()
        if self.stages.number != stage:
            self.recorder.event("stage", self.state.progress.step, **self.stages.fields)
        self.recorder.start(self.state.progress.step, self.timetable.last_step)
