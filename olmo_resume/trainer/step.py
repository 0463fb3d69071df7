"""One step: read the batch, measure it, and update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from olmo_resume.config import TrainConfig
from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import Loader, StepData
from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.norms import total_norm
from olmo_resume.engine import extra_passes
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import OlmoResumeError
from olmo_resume.optim.statistics import ParameterStatistics
from olmo_resume.resume.saved import Probe
from olmo_resume.runs.recorder import OpenRow
from olmo_resume.trainer.callbacks.base import Update
from olmo_resume.trainer.callbacks.custom import UserCallbacks
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.data.log import count_sources
from olmo_resume.trainer.spikes.batch_stats import describe_batch
from olmo_resume.trainer.state import Parts, Timetable

_ENOUGH_TARGETS = 256


@dataclass(kw_only=True)
class Stepper:
    config: TrainConfig
    engine: TransformerEngine
    data: TrainingData
    parts: Parts
    beat: Callable[[str], None]
    users: UserCallbacks
    error: OlmoResumeError | None = None  # A failed read, for all ranks to learn of.
    last_measured: StepData | None = None  # An audit runs its microbatches again.

    @cached_property  # The microbatch size is known only once the state is loaded.
    def _loader(self) -> Loader:
        config, world = self.config, self.engine.world
        return Loader(
            self.data.dataset,
            self.data.order,
            batch_size=config.global_train_batch_size,
            microbatch_size=self.parts.steering.microbatch_size,
            sequence_length=config.model.max_sequence_length,
            instances=self.data.instances,
            share=partial(self.engine.model.assignment.microbatches, rank=world.rank),
            threads=max(config.data.num_workers, 1),
            prefetch=2 if config.data.prefetch_factor is None else config.data.prefetch_factor,
            pin=True,
            timeout=config.data.timeout,
        )

    @cached_property
    def _blank(self) -> Batch:
        size = min(self.parts.steering.microbatch_size, self.config.global_train_batch_size)
        return self.data.dataset.blank(size)

    @property
    def _scaled(self) -> bool:
        return self.config.precision == "amp_fp16"

    @property
    def loss_scale(self) -> float:
        return self.parts.steering.loss_scale if self._scaled else 1.0

    def close(self) -> None:
        """Stop reading ahead."""
        if (loader := vars(self).pop("_loader", None)) is not None:
            loader.close()

    def read(self, timetable: Timetable) -> StepData:
        """The next batch. A rank that cannot read it runs on blanks, so that no other hangs."""
        self.beat("data")
        try:
            data = self._loader.load(timetable.state.progress, timetable.skipped_ranges)
            return self.users.edit(data)
        except OlmoResumeError as error:
            self.error = error
            indices = np.zeros(self.config.global_train_batch_size, int)
            return StepData(timetable.next_start, indices, {})

    def measure(self, data: StepData, flag: Callable[[], bool] = lambda: False) -> Measurement:
        """An fp16 overflow is answered by running the same batch again, so that none is lost."""
        steering, self.last_measured = self.parts.steering, data
        first_scale = steering.loss_scale, steering.steps_at_loss_scale
        while True:
            self.beat("step")
            size = steering.microbatch_size
            measured = self.engine.measure(data, size, self._blank, self.loss_scale, flag)
            if measured.finite or not self._scaled or not math.isfinite(measured.loss):
                return measured
            if not steering.halve_loss_scale():
                steering.loss_scale, steering.steps_at_loss_scale = first_scale
                return measured

    def probe(self, timetable: Timetable, compiled: bool) -> Probe | None:
        """What the next step will begin with: its data, its rate, and one microbatch's losses."""
        engine, start = self.engine, timetable.next_start
        try:
            with engine.world.raise_on_all_ranks():
                indices = self.data.order.batch_at(start, self.config.global_train_batch_size)
                batch = self.data.dataset.read(indices[: self.parts.steering.microbatch_size])
        except OlmoResumeError:
            return None  # Unreadable data must not stand in the way of a save.
        modes = [module.training for module in engine.model.module.modules()]
        probe = extra_passes.probe_passes if compiled else extra_passes.probe
        losses = as_hex([value.hex() for value in probe(engine, batch, start)])
        return {
            "data": as_hex(indices.tolist(), batch.digest),
            "learning rate": timetable.learning_rate(start),
            "modules in evaluation mode": engine.world.any(not all(modes)),
            "compiled": compiled,
            "losses": sorted(set(engine.world.gather(losses))),  # All ranks should agree.
        }

    def complete(
        self, timetable: Timetable, data: StepData, measured: Measurement, *, update: bool
    ) -> OpenRow:
        """Make the step's update, or drop it, and return its row."""
        steering, start = self.parts.steering, data.start
        after = timetable.after(start)
        rate = timetable.learning_rate(start)
        clip_factor = timetable.schedule(start).clip_factor(after.step, after.tokens)
        row = self._row(data, measured, rate, clip_factor) | {"optim/skipped": int(not update)}
        row |= count_sources(self.data, self.parts.mixture.tokens, data, measured)
        scale, logged = self.loss_scale, dict[str, Any]()
        if update and self.users.defines("before_update"):
            self.engine.scale_gradients(1 / scale)
            measured, shown = self._show_gradients(measured, row, rate)
            scale = 1.0
            logged = shown.logged
            rate = shown.learning_rate
            update = not shown.skipped
            row |= self._rates(rate) | {"optim/skipped": int(not update)}
        if self.config.spikes.recheck:  # An update would give a damaged state digests of its own.
            self.engine.check_memory()
        details = self._update(measured, after.step, rate, clip_factor, scale) if update else dict
        if not update:
            self.engine.renew_digests()
        if self._scaled:
            row["optim/loss_scale"] = steering.loss_scale
            steering.count_step_at_loss_scale()
        if update:
            self._count_loss(measured)
        steering.last_batch = start.next_batch
        row["optim/updates"] = self.engine.optimizer.updates
        return OpenRow(row, data.indices.tolist(), self.engine.digests.get, details, logged)

    def _show_gradients(
        self, measured: Measurement, row: dict[str, Any], rate: float
    ) -> tuple[Measurement, Update]:
        """The callbacks may change them, so the norms to clip by are measured again."""
        shown = Update(
            number=row["step"],
            row=row,
            loss=measured.loss,
            grad_norm=measured.total_norm,
            grad_norms=measured.norms,
            counts=measured.counts,
            learning_rate=rate,
        )
        self.users.before_update(shown)
        norms = self.engine.gradient_norms()
        shown.skipped, shown.learning_rate = shown.skipped or not norms, float(shown.learning_rate)
        return replace(measured, norms=norms, total_norm=total_norm([*norms.values()])), shown

    def _rates(self, rate: float) -> dict[str, float]:
        groups = enumerate(self.engine.optimizer.groups)
        return {f"optim/learning_rate_group{n}": rate * group.lr_factor for n, group in groups}

    def _count_loss(self, measured: Measurement) -> None:
        """Toward the lowest, unless the targets are so few that the loss is a matter of luck."""
        targets = measured.totals.target_tokens
        tokens = measured.totals.instances * self.config.model.max_sequence_length
        if targets >= min(_ENOUGH_TARGETS, tokens / 10):
            share = 1.0 if self.config.divides_by_targets else targets / tokens
            self.parts.steering.count_loss(measured.loss, share)

    def _update(
        self, measured: Measurement, step: int, rate: float, clip_factor: float, scale: float
    ) -> Callable[[], dict[str, float]]:
        """Clip and update. Return what will give the step's per-parameter metrics."""
        config, optimizer = self.config, self.engine.optimizer
        if config.max_grad_norm_ratio is not None:
            clips = optimizer.clip_adaptive(
                measured.norms, config.max_grad_norm_ratio * clip_factor, step
            )
        else:
            clips = optimizer.clip_fixed(
                measured.total_norm, (config.max_grad_norm or math.inf) * clip_factor
            )
        gradients = self.engine.model.gradients()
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
        self.engine.update(gradients, factors, rate, counts=measured.counts)
        return lambda: (statistics.metrics() if statistics else {}) | details

    def _row(
        self, data: StepData, measured: Measurement, rate: float, clip_factor: float
    ) -> dict[str, Any]:
        config = self.config
        start = data.start
        packed = self.data.index.packed
        per_token = (
            measured.loss_of() if packed and not config.divides_by_targets else measured.loss
        )
        row: dict[str, Any] = {
            "step": start.step + 1,
            "train/CrossEntropyLoss": measured.loss,
            "train/Perplexity": math.inf if per_token > 700 else math.exp(per_token),
        }
        if config.softmax_auxiliary_loss:
            row["train/ZLoss"] = measured.z_loss
        row |= {f"train/{name}": value for name, value in measured.named_losses.items()}
        row |= measured.metrics
        if config.data.instance_filter is not None:  # OLMo's name; the count is the whole batch's.
            row["train/masked_instances_local_rank"] = measured.totals.masked_instances
        row["optim/total_grad_norm"] = measured.total_norm
        row |= self._rates(rate)
        if config.max_grad_norm is not None:
            row["optim/max_grad_norm"] = config.max_grad_norm * clip_factor
        if packed:
            row["data/real_tokens"] = measured.totals.real_tokens
            row["data/target_tokens"] = measured.totals.target_tokens
        sources = self.data.dataset.sources(data.indices)
        return row | {
            "data/digest": measured.data_digest,
            "data/epoch": start.epoch,
            "data/position": start.position,
            "data/batch": start.next_batch,
            **describe_batch(measured.totals, sources, config.model.max_sequence_length),
        }
