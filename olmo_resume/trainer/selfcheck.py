"""A resume's proof that it is the run it continues."""

import logging
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from olmo_resume.distributed.digests import as_hex
from olmo_resume.errors import OlmoResumeError, TrainingError
from olmo_resume.tracking import history
from olmo_resume.tracking.compare import causal_order, first_mismatch
from olmo_resume.trainer.run import Run

log = logging.getLogger(__name__)

_MOST_ROWS_COMPARED = 10_000


def take_probe(run: Run) -> dict[str, Any] | None:
    """What the next step will begin with: its data, its rate, and one microbatch's losses."""
    start, size = run.next_start, run.config.global_train_batch_size
    try:
        with run.world.together():
            indices = run.order.batch(start.epoch, start.position, size)
            batch = run.dataset.read(indices[: run.steering.microbatch_size])
    except OlmoResumeError:
        return None  # Unreadable data must not stand in the way of a save.
    modes = [module.training for module in run.engine.model.module.modules()]
    losses = as_hex([loss.hex() for loss in run.engine.probe(batch, start)])
    return {
        "data": as_hex(indices.tolist(), batch.digest),
        "learning rate": run.learning_rate(start),
        "modules in evaluation mode": run.world.any(not all(modes)),
        "losses": sorted(set(run.world.gather(losses))),  # All ranks should find the same.
    }


def check_load(run: Run, parts: Mapping[str, Any], loaded: Mapping[str, str], exact: bool) -> None:
    """Compare the state with the digests that were saved, and redo the probe if there is one."""
    saved, step = parts.get("digests"), run.progress.step
    if not saved:
        return
    for name, digest in loaded.items():
        if digest != saved[name]:
            return _mismatch(run, step, name, f"its digest is {digest}, not {saved[name]}")
    checked = " and ".join(loaded)
    if exact and (then := parts.get("probe")) and (now := take_probe(run)):
        for cause in ("data", "learning rate"):
            if now[cause] != then[cause]:
                detail = f"the next step's is {now[cause]}, not {then[cause]}"
                return _mismatch(run, step, cause, detail)
        if now != then or len(now["losses"]) > 1:
            return _mismatch(run, step, *_explain_losses(run, now, then))
        checked += ", and the next step's data, learning rate and first losses,"
    _verified(run, step, f"the {checked} are as they were saved")


def _explain_losses(run: Run, now: Mapping[str, Any], then: Mapping[str, Any]) -> tuple[str, str]:
    if now["modules in evaluation mode"] != then["modules in evaluation mode"]:
        return "hidden state", "modules were left in evaluation mode, which no checkpoint holds"
    if len(now["losses"]) > 1 or len(then["losses"]) > 1 or take_probe(run) != now:
        return "randomness", "one microbatch gives other losses from rank to rank or run to run"
    return "hidden state", "the same weights and data give other losses than before the stop"


def rows_to_expect(folder: Path, step: int) -> dict[int, dict[str, Any]]:
    """The rows after `step` in the folder's log, up to where that log branched."""
    branches: list[int] = []
    for event in history.read_events(folder):
        if event["event"] == "resume":
            branches = [at for at in branches if at < event["step"]]
            branches += [] if event.get("exact") else [event["step"]]
        elif event["event"] == "rollback":
            branches.append(event["to_step"])
    last = min((at for at in branches if at >= step), default=None)
    return {
        row["step"]: {key: value for key, value in row.items() if causal_order(key) is not None}
        for row in islice(history.read_rows(folder, step + 1, last), _MOST_ROWS_COMPARED)
    }


def settle_row(run: Run) -> None:
    """Write the last step's row, and compare it with the earlier log's, if that has one."""
    row = run.recorder.settle()
    if row is None or (expected := run.expected_rows.pop(row["step"], None)) is None:
        return
    run.rows_verified += 1
    if mismatch := first_mismatch(expected, row):
        run.expected_rows.clear()  # All later rows would differ too, and say nothing new.
        run.rows_verified = 0
        detail = f"{mismatch.key} is {mismatch.found!r}, and was {mismatch.expected!r} before"
        _mismatch(run, row["step"], mismatch.cause, detail)
    elif not run.expected_rows:
        conclude(run, row["step"])


def conclude(run: Run, step: int) -> None:
    """Report on the rows compared so far, and compare no more."""
    if count := run.rows_verified:
        steps = f"steps {step - count + 1} to {step}" if count > 1 else f"step {step}"
        _verified(run, step, f"{steps} ran again with the same bits")
    run.expected_rows, run.rows_verified = {}, 0


def _verified(run: Run, step: int, detail: str) -> None:
    log.info("Resume verified: %s.", detail)
    run.recorder.event("check", step, result="verified", cause=None, detail=detail)


def _mismatch(run: Run, step: int, cause: str, detail: str) -> None:
    run.recorder.event("check", step, result="mismatch", cause=cause, detail=detail)
    message = (
        f"The resume does not match the run it continues. First difference, at step {step}: "
        f"{cause}; {detail}. Run `olmo-resume verify` with this config to narrow it down."
    )
    if run.config.checkpoint.on_mismatch == "stop":
        raise TrainingError(f"{message} To train on regardless, set checkpoint.on_mismatch=warn.")
    run.recorder.warn("%s", message)
