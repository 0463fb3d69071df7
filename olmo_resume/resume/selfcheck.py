"""A resume's proof that it is the run it continues."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.distributed.digests import as_hex
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import OlmoResumeError, TrainingError
from olmo_resume.resume.code import edits
from olmo_resume.runs import history
from olmo_resume.runs.compare import causal_order, first_mismatch
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.state import Timetable, TrainState

log = logging.getLogger(__name__)

_MOST_ROWS_COMPARED = 10_000
_ACCEPT = "pass --checkpoint.on_mismatch=branch for one start, which begins a branch"


class Difference(NamedTuple):
    """How a resume departs from the run, though no setting has changed."""

    step: int
    cause: str
    detail: str
    found: Any = None  # What this job has. A later job that finds the same is on the same branch.


@dataclass
class SelfCheck(Callback):
    """Checks the state as it is loaded, and then each step that an earlier job also ran.

    Nothing else calls a resume exact. A part that cannot vouch for it yet adds to `doubts` a
    function, which gives its reasons for as long as they hold. That is called at the start and
    after each row, until there are none. It must not wait, nor call a collective.
    """

    on_mismatch: str
    engine: TransformerEngine
    data: TrainingData
    state: TrainState
    timetable: Timetable
    recorder: Recorder
    expected_rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    verified_steps: list[int] = field(default_factory=list)
    doubts: list[Callable[[], list[str]]] = field(default_factory=list)
    exact: bool | None = False  # None until it is shown.
    _unproven: str | None = None  # What only steps that run again can make up for.
    _loaded: str | None = None  # What `examine` found to be as it was saved.

    @property
    def accepts(self) -> bool:
        return self.on_mismatch != "stop"

    def take_probe(self, compiled: bool | None = None) -> dict[str, Any] | None:
        """What the next step will begin with: its data, its rate, and one microbatch's losses.

        They come from the model as it trains, compiled or not, unless `compiled` says otherwise.
        """
        compiled = bool(self.engine.config.compile) if compiled is None else compiled
        start, size = self.timetable.next_start, self.engine.config.global_train_batch_size
        try:
            with self.engine.world.raise_on_all_ranks():
                indices = self.data.order.batch_at(start, size)
                batch = self.data.dataset.read(indices[: self.state.steering.microbatch_size])
        except OlmoResumeError:
            return None  # Unreadable data must not stand in the way of a save.
        modes = [module.training for module in self.engine.model.module.modules()]
        probe = self.engine.probe_passes if compiled else self.engine.probe
        losses = as_hex([value.hex() for value in probe(batch, start)])
        return {
            "data": as_hex(indices.tolist(), batch.digest),
            "learning rate": self.timetable.learning_rate(start),
            "modules in evaluation mode": self.engine.world.any(not all(modes)),
            "compiled": compiled,
            "losses": sorted(set(self.engine.world.gather(losses))),  # All ranks should agree.
        }

    def examine(
        self, parts: Mapping[str, Any], loaded: Mapping[str, str], *, unchanged: bool, goes_on: bool
    ) -> Difference | None:
        """Compare the state with its saved digests, the code with its own, and redo the probe.

        `unchanged`: the same bits are expected. `goes_on`: it is no new run from these weights.
        """
        saved, step, code = parts.get("digests"), self.state.progress.step, self.state.code
        self._unproven = "the checkpoint has no digests"
        if not saved or not loaded:
            return None
        for name, digest in loaded.items():
            if digest != saved[name]:
                return Difference(step, name, f"its digest is {digest}, not {saved[name]}", digest)
        if goes_on and (edited := edits(parts.get("code", {}), code)):
            return Difference(step, "code", f"there are edits to {' and to '.join(edited)}", code)
        checked = " and ".join(loaded)
        self._unproven = "the checkpoint has no losses to test your code by" if code else None
        if (
            unchanged
            and (then := parts.get("probe"))
            and (now := self.take_probe(then["compiled"]))
        ):
            for cause in ("data", "learning rate"):
                if now[cause] != then[cause]:
                    detail = f"the next step's is {now[cause]}, not {then[cause]}"
                    return Difference(step, cause, detail, now)
            # Only `portable` promises that every rank's device gives the same bits.
            if now != then or (now["losses"][1:] and self.engine.plan.determinism == "portable"):
                return Difference(step, *self._explain_losses(now, then), now)
            checked += ", and the next step's data, learning rate and first losses,"
            self._unproven = None
        if code and "code" not in parts:
            self._unproven = "the checkpoint has no digests of your code"
        self._loaded = f"the {checked} are as they were saved"
        return None

    def begin(self, *, unchanged: bool) -> None:
        """Say what `examine` has shown, and what is still to be."""
        self.exact = None if unchanged else False
        if self._loaded:
            self._verified(self.state.progress.step, self._loaded)
        if self.exact is None:
            log.info("Not yet shown to be the same run: %s.", "; ".join(self.open_questions()))

    def open_questions(self) -> list[str]:
        """What keeps the resume from being called exact, where it may be."""
        own = [self._unproven] if self._unproven else []
        if steps := list(self.expected_rows):
            own = [f"{_in_words(steps)} must run again with the same bits"]
        return own + [reason for doubt in self.doubts for reason in doubt()]

    def _explain_losses(self, now: Mapping[str, Any], then: Mapping[str, Any]) -> tuple[str, str]:
        if now["modules in evaluation mode"] != then["modules in evaluation mode"]:
            return "hidden state", "modules were left in evaluation mode, which no checkpoint holds"
        several = len(now["losses"]) > 1 or len(then["losses"]) > 1
        if several or self.take_probe(now["compiled"]) != now:
            return "randomness", "one microbatch gives other losses from rank to rank or run to run"
        return "hidden state", "the same weights and data give other losses than before the stop"

    def after_row(self, row: Mapping[str, Any]) -> None:
        if (expected := self.expected_rows.pop(row["step"], None)) is not None:
            self._compare(expected, row)
        elif self.exact is None and not self.open_questions():
            self._verified(row["step"], "all that the start had left open is as it was saved")

    def _compare(self, expected: dict[str, Any], row: Mapping[str, Any]) -> None:
        self.verified_steps.append(row["step"])
        if mismatch := first_mismatch(expected, row):
            # All later rows would differ too, and say nothing new.
            self.expected_rows, self.verified_steps = {}, []
            detail = f"{mismatch.key} is {mismatch.found!r}, and was {mismatch.expected!r} before"
            difference = Difference(row["step"], mismatch.cause, detail)
            if not self.accepts:  # The log now has the new row, so the event keeps the old one.
                raise self.refuse(difference, expected=expected, found=_compared(row))
            self.accept(difference)
            self.recorder.event("change", row["step"] - 1, changes=[as_change(difference)])
        elif not self.expected_rows:
            self.close()

    def before_rollback(self) -> None:
        self.close()

    def close(self) -> None:
        """Report on the rows compared so far, and compare no more."""
        done, missed = self.verified_steps, list(self.expected_rows)
        self.expected_rows, self.verified_steps = {}, []
        if done:
            self._unproven = None
            self._verified(done[-1], f"{_in_words(done)} ran again with the same bits")
        elif missed:
            self._unproven = "no step ran again"

    def _verified(self, step: int, detail: str) -> None:
        log.info("Resume verified: %s.", detail)
        fields = {}
        if self.exact is None and not self.open_questions():
            self.exact = fields["exact"] = True
            log.info("This is an exact continuation.")
        self.recorder.event("check", step, result="verified", cause=None, detail=detail, **fields)

    def accept(self, difference: Difference) -> None:
        self._record(difference, accepted=True)
        self.recorder.warn("%s It goes on as a branch.", _describe(difference))

    def refuse(self, difference: Difference, **fields: Any) -> TrainingError:
        self._record(difference, **fields)
        advice = "Undo what changed; `olmo-resume verify` with this config finds unsaved state"
        if difference.cause == "code":
            advice = "Put the code back"
        elif difference.cause in ("weights", "optimizer") and not fields:
            advice = "Name an earlier checkpoint as --load_path, without try_load_latest_save"
        return TrainingError(f"{_describe(difference)} {advice}. Or, to go on as it is, {_ACCEPT}.")

    def _record(self, difference: Difference, **fields: Any) -> None:
        self.exact, (step, cause, detail, _) = False, difference
        self.recorder.event("check", step, result="mismatch", cause=cause, detail=detail, **fields)


def as_change(difference: Difference) -> dict[str, Any]:
    """As a `change` event lists it."""
    return {"key": difference.cause, "old": None, "new": difference.detail, "kind": "accepted"}


def _describe(difference: Difference) -> str:
    return (
        "The resume does not match the run it continues. First difference, at step "
        f"{difference.step}: {difference.cause}; {difference.detail}."
    )


def _in_words(steps: list[int]) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"


def _compared(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if causal_order(key) is not None}


def rows_to_expect(folder: Path, step: int) -> dict[int, dict[str, Any]]:
    """The rows after `step` in the folder's log, up to where that log branched.

    A row that failed the check of the job which wrote it gives way to the one that it replaced.
    """
    branches: list[int] = []
    refused: dict[int, dict[str, Any]] = {}
    for event in history.read_events(folder):
        kind, at = event["event"], event["step"]
        # A start that its check refused has left the rows as they were.
        if kind == "resume" and (event.get("exact") is not False or event.get("reasons")):
            branches = [each for each in branches if each < at]
            branches += [at] if event.get("reasons") else []
        elif kind == "rollback":
            branches.append(event["to_step"])
        elif kind == "data_changed":  # The later steps read what they should not have.
            branches.append(at)
        elif kind == "check" and event.get("accepted"):
            branches, refused = [*branches, at - 1], {}
        elif kind == "check" and "expected" in event:
            refused[at] = event
    last = min((at for at in branches if at >= step), default=None)
    rows = {}
    for row in islice(history.read_rows(folder, step + 1, last), _MOST_ROWS_COMPARED):
        failure = refused.get(row["step"])
        if failure and not first_mismatch(failure["found"], row):
            rows[row["step"]] = failure["expected"]
        else:
            rows[row["step"]] = _compared(row)
    return rows
