"""Runs the evaluators when they are due, and gives way to a stop."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from olmo_resume.config import TrainConfig
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.trainer.callbacks.base import Callback, Step
from olmo_resume.trainer.callbacks.speed import Stopwatch
from olmo_resume.trainer.evaluation.evaluators import Evaluator, evaluate
from olmo_resume.trainer.recorder import Recorder
from olmo_resume.trainer.requests import Requests
from olmo_resume.trainer.state import Timetable, TrainState

log = logging.getLogger(__name__)

_SECONDS_IT_MAY_DELAY_A_STOP = 10.0


class _StopRequested(Exception):
    pass


@dataclass
class Evaluation(Callback):
    config: TrainConfig
    evaluators: list[Evaluator]
    engine: TransformerEngine
    state: TrainState
    timetable: Timetable
    requests: Requests
    recorder: Recorder
    stopwatch: Stopwatch
    beat: Callable[[str], None]

    def on_start(self, number: int) -> None:
        if self.state.owes_evaluation:
            self.recorder.amend_row(number, self._score_step())
        elif self.config.eval_on_load and number > 0:
            self.recorder.show_scores(number, self._score() or {})

    def after_step(self, step: Step) -> None:
        if step.number % self.config.eval_interval == 0 or step.number >= self.timetable.last_step:
            with self.stopwatch.timing("evaluation"):
                for name, score in self._score_step().items():
                    step.log(name, score)

    def _score_step(self) -> dict[str, float]:
        scores = self._score()
        self.state.owes_evaluation = scores is None
        return scores or {}

    def _score(self) -> dict[str, float] | None:
        """None means that a stop cut it short."""
        if not self.evaluators:
            return {}
        world, began = self.engine.world, time.monotonic()

        def on_batch() -> None:
            self.beat("evaluation")
            late = time.monotonic() - began > _SECONDS_IT_MAY_DELAY_A_STOP
            request = self.requests.own()
            if world.any(late and request is not None and not request.save_only):
                raise _StopRequested(request)

        try:
            with self.engine.evaluating():
                scores = evaluate(self.evaluators, self.engine.forward, world, on_batch)
        except _StopRequested as stop:
            step = self.state.progress.step
            log.info("The evaluation of step %d is cut short, to save in time.", step)
            self.requests.share(*stop.args)  # As it was seen: a STOP file may be gone by now.
            return None
        self.requests.share()
        return scores
