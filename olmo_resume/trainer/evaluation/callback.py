"""Runs the evaluators when they are due. If a stop cuts that short, the next job goes on."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.distributed.digests import as_hex
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.launch import attempt
from olmo_resume.resume.saved import UnfinishedEvaluation
from olmo_resume.runs.history import read_events
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback, Evaluated, Step
from olmo_resume.trainer.callbacks.custom import UserCallbacks
from olmo_resume.trainer.callbacks.speed import Stopwatch
from olmo_resume.trainer.evaluation.evaluators import (
    Evaluator,
    Tally,
    evaluate,
    indexes_of,
)
from olmo_resume.trainer.evaluation.swap import swapped_in
from olmo_resume.trainer.requests import Requests
from olmo_resume.trainer.state import Parts

log = logging.getLogger(__name__)

_SECONDS_IT_MAY_DELAY_A_STOP = 10.0
_MOST_BYTES_SAVED = 16 << 20  # Of a tally. A manifest may hold 64 MiB.


@dataclass(kw_only=True)
class Evaluation(Callback):
    config: TrainConfig
    evaluators: Sequence[Evaluator]
    engine: TransformerEngine
    parts: Parts
    last_step: Callable[[], int]
    requests: Requests
    recorder: Recorder
    stopwatch: Stopwatch
    beat: Callable[[str], None]
    users: UserCallbacks

    def on_start(self, number: int) -> None:
        if unfinished := self.parts.evaluation.unfinished:
            found = self._score_step(number, self._saved_tallies(unfinished), {})
            self.recorder.amend_row(number, found.logged)
            self.requests.add(r for r in found.requests if not r.save_only)  # It has been saved.
        elif attempt.trained_before():
            return  # A recovery is no new load.
        elif self.config.eval_on_load and (number > 0 or self.config.load_path):
            self._score_on_load(number)
        elif self.config.eval_on_load:
            log.info("eval_on_load has nothing to score: the run is at step 0, with no load_path.")

    def after_step(self, step: Step) -> None:
        if step.number % self.config.eval_interval == 0 or step.number >= self.last_step():
            with self.stopwatch.timing("evaluation"):
                found = self._score_step(step.number, {}, step.row)
            step.logged |= found.logged
            step.requests += found.requests

    def _score_on_load(self, step: int) -> None:
        """One try at each step, or jobs shorter than an evaluation would never train."""

        def was_cut_short() -> bool:
            events = read_events(Path(self.config.save_folder))
            return any((e["event"], e["step"]) == ("eval_on_load_stopped", step) for e in events)

        if self.config.stop_after != 0 and self.engine.world.on_rank_zero(was_cut_short):
            log.info("eval_on_load is left out: it took all of an earlier job's time.")
        elif (scores := self._score(step, {})) is None:
            self.recorder.event("eval_on_load_stopped", step)
        else:
            self.recorder.show_scores(step, scores)

    @property
    def _key(self) -> str:
        """A tally holds only under the settings and the data that it was begun with."""
        settings = config_to_dict(self.config)
        keys = "evaluators", "eval_subset_num_batches", "device_eval_batch_size", "tokenizer"
        batches = [evaluator.batches for evaluator in self.evaluators]
        data = [index.fingerprint for index in indexes_of(self.evaluators).values()]
        return as_hex([settings[key] for key in keys], batches, data, self.parts.steering.branch)

    def _saved_tallies(self, unfinished: UnfinishedEvaluation) -> dict[str, Tally]:
        """By the label of the weights. The model's own have none."""
        saved, key = json.loads(unfinished.tallies or "{}"), self._key
        return {k.removeprefix(key): Tally(**v) for k, v in saved.items() if k.startswith(key)}

    def _score_step(
        self, step: int, tallies: dict[str, Tally], row: Mapping[str, Any]
    ) -> Evaluated:
        scores, owed = self._score(step, tallies), self.parts.evaluation
        owed.unfinished = None
        if scores is None:
            saved = json.dumps({self._key + label: asdict(each) for label, each in tallies.items()})
            if len(saved) <= _MOST_BYTES_SAVED:
                owed.unfinished = UnfinishedEvaluation(tallies=saved)
            else:
                self.recorder.warn(
                    "Its scores so far are too many to save, so step %d will have none. "
                    "Set eval_subset_num_batches, or split the evaluator into smaller ones.",
                    step,
                )
        scores = scores or {}
        found = Evaluated(number=step, row=row, logged=dict(scores), scores=scores)
        if scores:
            self.users.after_evaluation(found)
        return found

    def _score(self, step: int, tallies: dict[str, Tally]) -> dict[str, float] | None:
        """None means that a stop cut it short."""
        if not self.evaluators:
            return {}
        world, began, stop = self.engine.world, time.monotonic(), None

        def should_stop() -> bool:
            nonlocal stop
            self.beat("evaluation")
            if (request := self.requests.own()) and not request.save_only:
                stop = request
            late = time.monotonic() - began > _SECONDS_IT_MAY_DELAY_A_STOP
            return world.any(late and stop is not None)

        scores = self._score_each(tallies, should_stop)
        if scores is None:
            log.info("The evaluation of step %d is cut short, to save in time.", step)
        self.requests.share(stop)  # As it was seen: a STOP file may be gone by now.
        return scores

    def _score_each(
        self, tallies: dict[str, Tally], should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """The model's own weights, and then each set that a callback offers."""
        engine, scores = self.engine, dict[str, float]()
        for label, weights in {"": {}, **self.users.weights_to_evaluate()}.items():
            tally = tallies.setdefault(label, Tally())
            with swapped_in(engine.model.parameters, weights), engine.evaluating():
                found = evaluate(
                    self.evaluators,
                    engine.forward,
                    engine.world,
                    should_stop,
                    tally,
                    idle=engine.model.blank,
                )
            if found is None:
                return None
            prefix = f"eval/{label}/" if label else "eval/"
            scores |= {name.replace("eval/", prefix, 1): score for name, score in found.items()}
        return scores
