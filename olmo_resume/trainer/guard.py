"""Decides, before the optimizer touches a weight, what becomes of a step."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from olmo_resume.data.loader import StepData
from olmo_resume.engine.engine import Measurement
from olmo_resume.errors import OlmoResumeError, TrainingError
from olmo_resume.trainer import diagnosis
from olmo_resume.trainer.habits import describe_batch
from olmo_resume.trainer.run import Run


class Verdict(Enum):
    UPDATE = auto()
    DROP_UPDATE = auto()  # The step counts, and the weights stay.
    PASS_OVER = auto()  # The batch is skipped, and no step is counted.
    ROLL_BACK = auto()
    RELOAD = auto()  # The state in memory is damaged, and the last checkpoint is not.


def review(
    run: Run, data: StepData, measured: Measurement, again: Callable[[], Measurement]
) -> tuple[Verdict, Measurement]:
    """Return the verdict, and the measurement to act on: a better one, if the hardware erred."""
    settings, detector = run.config.spikes, run.detector
    step, number = data.start.step + 1, data.start.next_batch
    outlier = detector.is_outlier(settings, *_signals(measured))

    # A stretch of bad data may be longer than the part that the rollback had seen.
    beyond = run.steering.batches_past_rollback(number)
    on_probation = beyond is not None and beyond <= settings.max_skip_batches
    if on_probation and outlier and diagnosis.weights_are_sound(run, data)[0]:
        return Verdict.PASS_OVER, measured

    repeatable = settings.recheck and run.engine.plan.determinism != "off"
    suspect = outlier and (detector.episode is None or not measured.finite)
    fault = diagnosis.find_fault(run, measured, again) if repeatable and suspect else None
    if fault is not None:
        _report(run, "onset", step, measured, onset=step, **fault.fields(run))
        if fault.remeasured is not None:
            measured = fault.remeasured
            outlier = detector.is_outlier(settings, *_signals(measured))
        elif settings.action == "rollback":
            return Verdict.RELOAD, measured
        elif settings.action != "log" or not measured.finite:
            raise OlmoResumeError(
                f"At step {step}, {fault.detail}. Take that hardware out, then resume the run."
            )

    sources = run.dataset.sources(data.indices)
    batch = describe_batch(measured.makeup, sources, run.config.model.max_sequence_length)
    episode = detector.episode
    findings = detector.observe(settings, step, number, *_signals(measured))
    episode = episode or detector.episode
    if episode is None:
        run.habits.observe(batch, sources)
        first = slice(run.steering.microbatch_size)
        run.habits.last_indices = data.indices[first].tolist()
        run.habits.last_loss = float(measured.instance_losses[first].mean())
        return Verdict.UPDATE, measured

    if "onset" in findings:
        if fault and not fault.remeasured:
            episode["cause"] = fault.fields(run)
        else:
            episode["cause"] = diagnosis.explain(run, data, batch, sources)
            evidence = diagnosis.evidence(run, data, measured) if run.recorder.log else {}
            _report(run, "onset", step, measured, onset=step, **episode["cause"], **evidence)
    for kind in findings:
        if kind == "blip" or (kind == "sustained" and not episode["reported"]):
            episode["reported"] = True
            _report(run, kind, step, measured, onset=episode["onset"], **episode["cause"])
    return _act(run, step, measured, outlier, "sustained" in findings), measured


def _signals(measured: Measurement) -> tuple[float, float]:
    return measured.loss if measured.finite else float("nan"), measured.total_norm


def _act(run: Run, step: int, measured: Measurement, outlier: bool, sustained: bool) -> Verdict:
    settings, episode = run.config.spikes, run.detector.episode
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
            + _next_steps(run, episode["onset"])
        )
    if settings.action == "stop":
        raise TrainingError(
            f"The loss spiked at step {episode['onset']} and had not recovered by step {step}, "
            f"and spikes.action is stop. {_next_steps(run, episode['onset'])}"
        )
    run.detector.accept(settings)
    return Verdict.UPDATE


def _next_steps(run: Run, onset: int) -> str:
    """A resume from the newest checkpoint would begin inside the spike, so name an earlier one."""
    run.store.wait()
    target = run.steering.rollback_target(onset, run.config.spikes.rollback_steps)
    earlier = [step for step in run.store.steps() if step <= target]
    start = f"with --load_path={run.folder}/step{max(earlier)}" if earlier else "from before it"
    return (
        f"See `olmo-resume report {run.folder}`. Then resume {start} and no "
        "try_load_latest_save, adding --spikes.action=rollback, data.skip or a lower learning rate."
    )


def _report(run: Run, kind: str, step: int, measured: Measurement, **fields: Any) -> None:
    scores = run.detector.scores(run.config.spikes, *_signals(measured))
    by_loss = kind != "onset" or scores.loss > run.config.spikes.threshold
    metric = "train/CrossEntropyLoss" if by_loss else "optim/total_grad_norm"
    value = measured.loss if by_loss else measured.total_norm
    run.recorder.event("spike", step, kind=kind, metric=metric, value=value, **fields)
    message = {
        "onset": f"Spike at step {step}: {metric} is {value:.4g}. "
        f"Likely cause: {fields.get('cause')} ({fields.get('detail')}).",
        "blip": f"The spike of step {fields['onset']} has passed, at step {step}.",
        "sustained": f"The spike of step {fields['onset']} has not recovered by step {step}.",
    }[kind]
    run.recorder.warn("%s", message)
