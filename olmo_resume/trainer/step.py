"""One step: read the batch, measure it, and, if the guard agrees, update."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from olmo_resume.data.loader import Loader, StepData
from olmo_resume.engine.engine import Measurement
from olmo_resume.errors import OlmoResumeError
from olmo_resume.optim.statistics import ParameterStatistics
from olmo_resume.trainer.habits import describe_batch
from olmo_resume.trainer.recorder import OpenRow
from olmo_resume.trainer.run import Run
from olmo_resume.trainer.speed import Speedometer


class Stepper:
    def __init__(self, run: Run) -> None:
        config, world, size = run.config, run.world, run.steering.microbatch_size
        self._run, self._scaled = run, config.precision == "amp_fp16"
        self._blank = run.dataset.blank(min(size, config.global_train_batch_size))
        self.loader = Loader(
            run.dataset,
            run.order,
            batch_size=config.global_train_batch_size,
            microbatch_size=size,
            sequence_length=config.model.max_sequence_length,
            rank=world.rank,
            ranks=world.size,
            threads=max(config.data.num_workers, 1),
            prefetch=2 if config.data.prefetch_factor is None else config.data.prefetch_factor,
            pin=True,
            timeout=config.data.timeout,
        )
        self.speed = Speedometer(config, world, run.environment["device"])
        self.error: OlmoResumeError | None = None  # A failed read, for all ranks to learn of.

    def read(self) -> StepData:
        """The next batch. A rank that cannot read it runs on blanks, so that no other hangs."""
        run, began = self._run, time.perf_counter()
        run.beat("data")
        try:
            data = self.loader.load(run.progress, run.skipped_ranges)
        except OlmoResumeError as error:
            self.error = error
            data = StepData(run.next_start, np.zeros(run.config.global_train_batch_size, int), {})
        self.speed.data_seconds += time.perf_counter() - began
        return data

    def measure(self, data: StepData, flag: Callable[[], bool] = lambda: False) -> Measurement:
        """An fp16 overflow is answered by running the same batch again, so that none is lost."""
        run = self._run
        first_scale = run.steering.loss_scale, run.steering.steps_at_loss_scale
        while True:
            run.beat("step")
            size = run.steering.microbatch_size
            measured = run.engine.measure(data, size, self._blank, self._loss_scale, flag)
            if measured.finite or not self._scaled or not math.isfinite(measured.loss):
                return measured
            if not run.steering.halve_loss_scale():
                run.steering.loss_scale, run.steering.steps_at_loss_scale = first_scale
                return measured

    @property
    def _loss_scale(self) -> float:
        return self._run.steering.loss_scale if self._scaled else 1.0

    def complete(self, data: StepData, measured: Measurement, *, update: bool) -> None:
        """Count the step, with or without its update, and open its row."""
        run, steering, start = self._run, self._run.steering, data.start
        after, rate = run.after(start), run.learning_rate(start)
        warmth = run.schedule(start).clip_factor(after.step, after.tokens)
        row = self._row(data, measured, rate, warmth) | {"optim/skipped": int(not update)}
        details = self._update(measured, after.step, rate, warmth) if update else dict
        if self._scaled:
            row["optim/loss_scale"] = steering.loss_scale
            steering.count_step_at_loss_scale()
        if update:
            run.digests = run.engine.digests()
            lowest = steering.lowest_loss
            steering.lowest_loss = measured.loss if lowest is None else min(lowest, measured.loss)
        run.progress, steering.last_batch = after, start.next_batch
        row["optim/updates"] = run.engine.optimizer.updates
        row |= self.speed.after_step(after.tokens, measured.peak_bytes)
        run.recorder.open_row = OpenRow(row, data.indices.tolist(), run.digests, details)

    def _update(
        self, measured: Measurement, step: int, rate: float, warmth: float
    ) -> Callable[[], dict[str, float]]:
        """Clip and update. Return what will give the step's per-parameter metrics."""
        config, optimizer = self._run.config, self._run.engine.optimizer
        if config.max_grad_norm_ratio is not None:
            clips = optimizer.clip_adaptive(
                measured.norms, config.max_grad_norm_ratio * warmth, step
            )
        else:
            clips = optimizer.clip_fixed(
                measured.total_norm, (config.max_grad_norm or math.inf) * warmth
            )
        gradients, scale = self._run.engine.model.gradients(), self._loss_scale
        factors = {name: clip / scale for name, clip in clips.items()}
        details, statistics = {}, None
        if config.wandb is not None:
            details = {f"optim/grad/{name}.norm": norm for name, norm in measured.norms.items()}
            interval = max(config.optimizer.metrics_log_interval or 1, config.wandb.log_interval)
            if step % interval == 0:
                statistics = ParameterStatistics(optimizer, gradients, factors, rate, scale)
                details["optim/clipping_rate"] = sum(c < 1 for c in clips.values()) / len(clips)
                for name, average in optimizer.grad_norm_averages.items():
                    details[f"optim/grad_norm_exp_avg/{name}"] = average
        optimizer.step(gradients, factors, rate)
        return lambda: (statistics.metrics() if statistics else {}) | details

    def _row(
        self, data: StepData, measured: Measurement, rate: float, warmth: float
    ) -> dict[str, Any]:
        run, config, start = self._run, self._run.config, data.start
        row: dict[str, Any] = {
            "step": start.step + 1,
            "train/CrossEntropyLoss": measured.loss,
            "train/Perplexity": math.inf if measured.loss > 700 else math.exp(measured.loss),
        }
        if config.softmax_auxiliary_loss:
            row["train/ZLoss"] = measured.z_loss
        if config.data.instance_filter is not None:  # OLMo's name; the count is the whole batch's.
            row["train/masked_instances_local_rank"] = measured.makeup.masked_instances
        row["optim/total_grad_norm"] = measured.total_norm
        for number in range(len(run.engine.optimizer.groups)):
            row[f"optim/learning_rate_group{number}"] = rate
        if config.max_grad_norm is not None:
            row["optim/max_grad_norm"] = config.max_grad_norm * warmth
        sources = run.dataset.sources(data.indices)
        return row | {
            "data/digest": measured.data_digest,
            "data/epoch": start.epoch,
            "data/position": start.position,
            "data/batch": start.next_batch,
            **describe_batch(measured.makeup, sources, config.model.max_sequence_length),
        }
