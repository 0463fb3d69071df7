"""The training loop, which is the same for a fresh run and a resumed one."""

import gc
import logging
import time
from contextlib import closing
from functools import partial
from itertools import count
from typing import NamedTuple

from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch.stopping import Request, StopWatcher
from olmo_resume.trainer import folder, guard, rollback, saving, selfcheck
from olmo_resume.trainer.evaluation import Evaluator, evaluate
from olmo_resume.trainer.guard import Verdict
from olmo_resume.trainer.profiling import Instruments
from olmo_resume.trainer.run import Run
from olmo_resume.trainer.step import Stepper

log = logging.getLogger(__name__)

_STEPS_BETWEEN_FULL_COLLECTIONS = 1000
_SECONDS_AN_EVALUATION_MAY_DELAY_A_STOP = 10.0


class Ending(NamedTuple):
    state: str
    reason: str


class _StopRequested(Exception):
    pass


class Loop:
    def __init__(self, run: Run, watcher: StopWatcher, evaluators: list[Evaluator]) -> None:
        self._run, self._watcher, self._evaluators = run, watcher, evaluators
        self._stepper, self._instruments = Stepper(run), Instruments(run)
        self._first_step, self._reloads = run.progress.step, count(1)
        self._request: Request | None = None  # The one that all ranks have agreed on.

    def train(self) -> Ending:
        """Step until there is a reason to end, and save."""
        ending = self.advance()
        self._finish(ending)
        return ending

    def advance(self) -> Ending:
        run, stepper = self._run, self._stepper
        with closing(stepper.loader), closing(self._instruments):
            self._prepare()
            while (ending := self._ending()) is None:
                with self._instruments.watching(run.progress.step + 1):
                    data = stepper.read()
                    measured = stepper.measure(data, self._has_news)
                    selfcheck.settle_row(run)
                    if measured.flagged:
                        self._share_news()
                    again = partial(stepper.measure, data)
                    verdict, measured = guard.review(run, data, measured, again)
                    if verdict in (Verdict.UPDATE, Verdict.DROP_UPDATE):
                        stepper.complete(data, measured, update=verdict is Verdict.UPDATE)
                if verdict is Verdict.ROLL_BACK:
                    rollback.roll_back(run, data.start.next_batch)
                elif verdict is Verdict.RELOAD:
                    self._reload()
                elif verdict is Verdict.PASS_OVER:
                    self._pass_over()
                else:
                    self._after_step(measured.loss)
        selfcheck.settle_row(run)
        return ending

    def _prepare(self) -> None:
        run, config = self._run, self._run.config
        if run.recorder.console:
            run.recorder.console.start(run.progress.step, run.last_step)
        if run.owes_evaluation:
            self._evaluate_step()
        elif config.eval_on_load and run.progress.step > 0:
            run.recorder.show_scores(run.progress.step, self._evaluate() or {})
        if config.gen1_gc_interval is not None:
            # Ranks that collect at the same step do not take turns holding each other up.
            gc.disable()
            gc.freeze()
        self._share_news()  # A signal may have come during start-up.

    def _ending(self) -> Ending | None:
        config, step, request = self._run.config, self._run.progress.step, self._request
        if request and self._run.owes_evaluation:  # Even the last step needs another job then.
            return Ending(request.state, request.reason)
        if step >= self._run.last_step:
            return Ending("finished", "max_duration was reached")
        if config.stop_at is not None and step >= config.stop_at:
            return Ending("stopped", "stop_at was reached")
        if config.stop_after is not None and step >= self._first_step + config.stop_after:
            return Ending("stopped", "stop_after was reached")
        return Ending(request.state, request.reason) if request and not request.save_only else None

    def _own_request(self) -> Request | None:
        if self._run.recorder.cancel_requested:
            return Request(False, "stopped", "the run was cancelled by a tag in W&B")
        return self._watcher.request()

    def _own_error(self) -> Exception | None:
        return self._stepper.error or self._run.store.error or self._run.recorder.error

    def _has_news(self) -> bool:
        """This rank's vote. It travels with the step's own sums, and so costs no extra wait."""
        return self._own_error() is not None or self._own_request() is not None

    def _share_news(self, seen: Request | None = None) -> None:
        news = self._run.world.gather((self._own_error(), seen or self._own_request()))
        for error, _ in news:
            if error is not None:
                raise error
        requests = list(filter(None, [self._request, *(request for _, request in news)]))
        if requests:  # A stop outweighs a save, and a user's stop a preemption.
            self._request = min(requests, key=lambda r: (r.save_only, r.state != "stopped"))

    def _reload(self) -> None:
        run, step = self._run, self._run.progress.step
        if (reloads := next(self._reloads)) > run.config.spikes.max_rollbacks:
            raise OlmoResumeError(
                f"The state has changed in memory {reloads} times in this job. Take out the "
                "hardware that the log names, then resume the run."
            )
        rollback.return_to(run, step, folder.branch_name(run, step))

    def _pass_over(self) -> None:
        run, start = self._run, self._run.next_start
        run.recorder.event("skip", start.step, batches=[start.next_batch] * 2)
        log.info("Batch %d is still an outlier, and is skipped too.", start.next_batch)
        run.progress = start.after_skipping(1, run.config.global_train_batch_size, len(run.dataset))

    def _after_step(self, loss: float) -> None:
        run, config, step = self._run, self._run.config, self._run.progress.step
        if step % config.eval_interval == 0 or step >= run.last_step:
            with self._stepper.speed.paused("evaluation"):
                self._evaluate_step()
        if self._has_diverged(loss):
            reason = f"the loss, {loss:.4g}, is over early_stopping_factor times its lowest"
            self._request = Request(False, "stopped", reason)
        if self._ending() is None:
            with self._stepper.speed.paused("checkpoint"):
                saving.save_if_due(run, asked=self._request is not None)
            if self._request is not None:
                self._watcher.acknowledge(self._request)
                self._request = None
        saving.record_notices(run)
        if config.gen1_gc_interval is not None and step % config.gen1_gc_interval == 0:
            gc.collect(1)
        if step % _STEPS_BETWEEN_FULL_COLLECTIONS == 0:
            gc.collect()

    def _has_diverged(self, loss: float) -> bool:
        run, config, progress = self._run, self._run.config, self._run.progress
        factor, lowest = config.early_stopping_factor, run.steering.lowest_loss
        if factor is None or lowest is None or progress.step % config.canceled_check_interval:
            return False
        now = run.schedule(progress).time(progress.step, progress.tokens)
        return now > config.scheduler.t_warmup and loss > factor * lowest

    def _evaluate_step(self) -> None:
        run, scores = self._run, self._evaluate()
        run.owes_evaluation = scores is None
        if scores:
            run.recorder.add_scores(run.progress.step, scores)

    def _evaluate(self) -> dict[str, float] | None:
        """None means that a stop cut it short."""
        run, began = self._run, time.monotonic()
        if not self._evaluators:
            return {}

        def on_batch() -> None:
            run.beat("evaluation")
            late = time.monotonic() - began > _SECONDS_AN_EVALUATION_MAY_DELAY_A_STOP
            request = self._own_request()
            if run.world.any(late and request is not None and not request.save_only):
                raise _StopRequested(request)

        try:
            with run.engine.evaluating():
                scores = evaluate(self._evaluators, run.engine.forward, run.world, on_batch)
        except _StopRequested as stop:
            log.info("The evaluation of step %d is cut short, to save in time.", run.progress.step)
            self._share_news(*stop.args)  # As it was seen: a STOP file may be gone by now.
            return None
        self._share_news()
        return scores

    def _finish(self, ending: Ending) -> None:
        run, config, step = self._run, self._run.config, self._run.progress.step
        selfcheck.conclude(run, step)
        if run.owes_evaluation:
            run.recorder.standing["owes_evaluation"] = True
        if run.saved != run.progress:
            saving.save(run, probe=ending.state != "finished")
        interval = config.save_interval_unsharded
        if interval is not None and config.save_num_unsharded_checkpoints_to_keep != 0:
            due = step > self._first_step and (step % interval == 0 or step == config.stop_at)
            if due or ending.state == "finished":
                saving.save_unsharded(run)
        run.beat("last save")
        run.store.wait()
        saving.record_notices(run)
        run.world.raise_first(run.recorder.error)
        if self._request is not None:
            self._watcher.acknowledge(self._request)
