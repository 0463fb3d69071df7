"""Decides, before the optimizer touches a weight, what becomes of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import SpikesConfig
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.printed import shell_override, shell_path
from olmo_resume.data.loader import StepData
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import TrainingError
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback, Verdict
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.spikes import diagnosis
from olmo_resume.trainer.spikes.batch_stats import describe_batch
from olmo_resume.trainer.spikes.hardware import HardwareFaults
from olmo_resume.trainer.state import Parts


@dataclass(kw_only=True)
class SpikeGuard(Callback):
    stage: StageConfig
    engine: TransformerEngine
    training_data: TrainingData
    parts: Parts
    measure: Callable[[StepData], Measurement]
    recorder: Recorder
    store: CheckpointStore
    faults: HardwareFaults

    @property
    def settings(self) -> SpikesConfig:
        return self.stage.config.spikes

    def review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        """If the hardware erred, the measurement that comes back is a better one."""
        if not measured.totals.target_tokens and measured.finite:
            return Verdict.UPDATE, measured  # Its loss of 0 says nothing of the weights.
        settings = self.settings
        engine = self.engine
        parts = self.parts
        detector = parts.detector
        step = data.start.step + 1
        number = data.start.next_batch
        dataset, order = self.training_data.dataset, self.training_data.order
        if isinstance(order, MixtureOrder) and order.loses_a_source(
            parts.steering.last_batch, number
        ):
            parts.batch_stats.reset()
        outlier = detector.is_outlier(settings, *_signals(measured))
        test_weights = partial(diagnosis.weights_are_sound, engine, dataset, parts, data.start)

        if outlier and (truth := self._rule_out_hardware(data, measured)) is not measured:
            measured, outlier = truth, detector.is_outlier(settings, *_signals(truth))

        # A stretch of bad data may be longer than the part that the rollback had seen.
        beyond = parts.steering.batches_past_rollback(number)
        on_probation = beyond is not None and beyond <= settings.max_skip_batches
        is_other_data = not parts.batch_stats.features  # An edit of the data clears them.
        if on_probation and outlier and not is_other_data and test_weights()[0]:
            return Verdict.SKIP_BATCH, measured

        if is_other_data:
            detector.shift_to(*_signals(measured))
            outlier = detector.is_outlier(settings, *_signals(measured))
        sources, stats = dataset.sources(data.indices), parts.batch_stats
        batch = describe_batch(measured.totals, sources, engine.config.model.max_sequence_length)
        episode = detector.episode
        findings = detector.observe(settings, step, number, *_signals(measured))
        episode = episode or detector.episode
        if episode is None:
            stats.observe(batch, sources)
            first = slice(parts.steering.microbatch_size)
            stats.last_indices = data.indices[first].tolist()
            stats.last_loss = float(measured.instance_losses[first].mean())
            return Verdict.UPDATE, measured

        if "onset" in findings:
            # One rank's view, since a collective follows and nodes may name files differently.
            departures = engine.world.broadcast(stats.departures(batch, sources))
            faults = engine.spec.faults_shown_by(measured.counts)
            episode["cause"] = cause = diagnosis.explain(departures, test_weights, faults)
            if table := self.training_data.table:
                cause["detail"] += f"; {diagnosis.worst_sources(table, data, measured)}"
            logs = self.recorder.keeps_folder
            evidence = diagnosis.evidence(dataset, data, measured) if logs else {}
            self._report("onset", step, measured, onset=step, **cause, **evidence)
        for kind in findings:
            if kind == "blip" or (kind == "sustained" and not episode["reported"]):
                episode["reported"] = True
                self._report(kind, step, measured, onset=episode["onset"], **episode["cause"])
        return self._verdict(step, measured, outlier, "sustained" in findings), measured

    def _rule_out_hardware(self, data: StepData, measured: Measurement) -> Measurement:
        """Return the step's true result, or raise `HardwareFault` if it cannot be had."""
        engine, step = self.engine, data.start.step + 1
        try:
            engine.require_intact()
            if not self.settings.recheck or engine.plan.determinism == "off":
                return measured
            truth, fault = diagnosis.recheck(engine.world, measured, partial(self.measure, data))
        except HardwareFault as incurable:
            incurable.step = step
            raise
        if fault:
            self.faults.note(fault, step)
        return truth

    def _verdict(self, step: int, measured: Measurement, outlier: bool, sustained: bool) -> Verdict:
        settings, episode = self.settings, self.parts.detector.episode
        if episode is None:
            return Verdict.UPDATE
        if settings.action == "skip_step" and episode["length"] <= settings.max_skip_batches:
            return Verdict.DROP_UPDATE if outlier else Verdict.UPDATE
        if not sustained:
            return Verdict.UPDATE
        if settings.action == "rollback":
            return Verdict.ROLL_BACK
        if not measured.finite:
            raise TrainingError(
                f"Step {step} is not finite: its loss is {measured.loss} and its gradient norm "
                f"{measured.total_norm}. The weights were not updated. "
                + self._advice(episode["onset"])
            )
        if settings.action == "stop":
            raise TrainingError(
                f"The loss spiked at step {episode['onset']} and had not recovered by step {step}, "
                f"and spikes.action is stop. {self._advice(episode['onset'])}"
            )
        self.parts.detector.accept(settings)
        return Verdict.UPDATE

    def _advice(self, onset: int) -> str:
        """The newest checkpoint may lie inside the spike, so name an earlier one."""
        self.store.wait()
        target = self.parts.steering.rollback_target(onset, self.settings.rollback_steps)
        earlier = [step for step in self.store.steps() if step <= target]
        folder, start = self.store.folder, "from before it"
        if earlier:
            start = "with " + shell_override("load_path", f"{folder}/step{max(earlier)}")
        return (
            f"See `olmo-resume report {shell_path(folder)}`. Then resume {start} and no "
            "try_load_latest_save, adding --spikes.action=rollback, data.skip or a lower learning "
            "rate."
        )

    def _report(self, kind: str, step: int, measured: Measurement, **fields: Any) -> None:
        scores = self.parts.detector.scores(self.settings, *_signals(measured))
        by_loss = kind != "onset" or scores.loss > self.settings.threshold
        metric = "train/CrossEntropyLoss" if by_loss else "optim/total_grad_norm"
        value = measured.loss if by_loss else measured.total_norm
        if self.stage.number:
            fields |= {
                "stage": self.stage.number,
                "detail": f"{fields.get('detail')}; in {self.stage}",
            }
        self.recorder.event("spike", step, kind=kind, metric=metric, value=value, **fields)
        message = {
            "onset": f"Spike at step {step}: {metric} is {value:.4g}. "
            f"Likely cause: {fields.get('cause')} ({fields.get('detail')}).",
            "blip": f"The spike of step {fields['onset']} has passed, at step {step}.",
            "sustained": f"The spike of step {fields['onset']} has not recovered by step {step}.",
        }[kind]
        self.recorder.warn("%s", message)


def _signals(measured: Measurement) -> tuple[float, float]:
    return measured.loss if measured.finite else float("nan"), measured.total_norm
