"""A resume's proof that it is the run it continues."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from olmo_resume.distributed.digests import as_hex
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import OlmoResumeError, TrainingError
from olmo_resume.tracking import history
from olmo_resume.tracking.compare import causal_order, first_mismatch
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.data import TrainingData
from olmo_resume.trainer.recorder import Recorder
from olmo_resume.trainer.state import Timetable, TrainState

log = logging.getLogger(__name__)

_MOST_ROWS_COMPARED = 10_000


@dataclass
class SelfCheck(Callback):
    """Checks the state as it is loaded, and then each step that an earlier job also ran."""

    on_mismatch: str
    engine: TransformerEngine
    data: TrainingData
    state: TrainState
    timetable: Timetable
    recorder: Recorder
    expected_rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    verified_steps: list[int] = field(default_factory=list)

    def take_probe(self) -> dict[str, Any] | None:
        """What the next step will begin with: its data, its rate, and one microbatch's losses."""
        start, size = self.timetable.next_start, self.engine.config.global_train_batch_size
        try:
            with self.engine.world.together():
                indices = self.data.order.batch_at(start, size)
                batch = self.data.dataset.read(indices[: self.state.steering.microbatch_size])
        except OlmoResumeError:
            return None  # Unreadable data must not stand in the way of a save.
        modes = [module.training for module in self.engine.model.module.modules()]
        losses = as_hex([loss.hex() for loss in self.engine.probe(batch, start)])
        return {
            "data": as_hex(indices.tolist(), batch.digest),
            "learning rate": self.timetable.learning_rate(start),
            "modules in evaluation mode": self.engine.world.any(not all(modes)),
            "losses": sorted(set(self.engine.world.gather(losses))),  # All ranks should agree.
        }

    def check_load(self, parts: Mapping[str, Any], loaded: Mapping[str, str], exact: bool) -> None:
        """Compare the state with the digests that were saved, and redo the probe, if any."""
        saved, step = parts.get("digests"), self.state.progress.step
        if not saved or not loaded:
            return
        for name, digest in loaded.items():
            if digest != saved[name]:
                return self._mismatch(step, name, f"its digest is {digest}, not {saved[name]}")
        checked = " and ".join(loaded)
        if exact and (then := parts.get("probe")) and (now := self.take_probe()):
            for cause in ("data", "learning rate"):
                if now[cause] != then[cause]:
                    detail = f"the next step's is {now[cause]}, not {then[cause]}"
                    return self._mismatch(step, cause, detail)
            if now != then or len(now["losses"]) > 1:
                return self._mismatch(step, *self._explain_losses(now, then))
            checked += ", and the next step's data, learning rate and first losses,"
        self._verified(step, f"the {checked} are as they were saved")

    def _explain_losses(self, now: Mapping[str, Any], then: Mapping[str, Any]) -> tuple[str, str]:
        if now["modules in evaluation mode"] != then["modules in evaluation mode"]:
            return "hidden state", "modules were left in evaluation mode, which no checkpoint holds"
        if len(now["losses"]) > 1 or len(then["losses"]) > 1 or self.take_probe() != now:
            return "randomness", "one microbatch gives other losses from rank to rank or run to run"
        return "hidden state", "the same weights and data give other losses than before the stop"

    def after_row(self, row: Mapping[str, Any]) -> None:
        if (expected := self.expected_rows.pop(row["step"], None)) is None:
            return
        self.verified_steps.append(row["step"])
        if mismatch := first_mismatch(expected, row):
            # All later rows would differ too, and say nothing new.
            self.expected_rows, self.verified_steps = {}, []
            detail = f"{mismatch.key} is {mismatch.found!r}, and was {mismatch.expected!r} before"
            self._mismatch(row["step"], mismatch.cause, detail)
        elif not self.expected_rows:
            self.close()

    def before_rollback(self) -> None:
        self.close()

    def close(self) -> None:
        """Report on the rows compared so far, and compare no more."""
        if done := self.verified_steps:
            steps = f"steps {done[0]} to {done[-1]}" if done[1:] else f"step {done[0]}"
            self._verified(done[-1], f"{steps} ran again with the same bits")
        self.expected_rows, self.verified_steps = {}, []

    def _verified(self, step: int, detail: str) -> None:
        log.info("Resume verified: %s.", detail)
        self.recorder.event("check", step, result="verified", cause=None, detail=detail)

    def _mismatch(self, step: int, cause: str, detail: str) -> None:
        self.recorder.event("check", step, result="mismatch", cause=cause, detail=detail)
        message = (
            f"The resume does not match the run it continues. First difference, at step {step}: "
            f"{cause}; {detail}. Run `olmo-resume verify` with this config to narrow it down."
        )
        if self.on_mismatch == "stop":
            raise TrainingError(
                f"{message} To train on regardless, set checkpoint.on_mismatch=warn."
            )
        self.recorder.warn("%s", message)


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
