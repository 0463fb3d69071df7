"""A resume's proof that it is the run it continues."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.branches import run_tag
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.errors import TrainingError
from olmo_resume.resume.code import Code, edits
from olmo_resume.resume.compare import Continuation, Difference
from olmo_resume.resume.decide import FolderPlan
from olmo_resume.resume.find import log_leads_to
from olmo_resume.resume.folder import logs
from olmo_resume.resume.saved import Probe, SavedRun
from olmo_resume.runs import history
from olmo_resume.runs.compare import causal_order, first_mismatch
from olmo_resume.runs.recorder import Recorder
from olmo_resume.storage.files import is_url

log = logging.getLogger(__name__)

_MOST_ROWS_COMPARED = 10_000
_ACCEPT = "pass --checkpoint.on_mismatch=branch for one start, which begins a branch"


@dataclass
class SelfCheck:
    """Checks the state as it is loaded, and then each step that an earlier job also ran.

    Nothing else calls a resume exact. A part that cannot vouch for it yet adds to `doubts` a
    function, which gives its reasons for as long as they hold. That is called at the start and
    after each row, until there are none. It must not wait, nor call a collective.
    """

    on_mismatch: str
    recorder: Recorder
    expected_rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    verified_steps: list[int] = field(default_factory=list)
    doubts: list[Callable[[], list[str]]] = field(default_factory=list)
    # Collective, before a refusal. It raises if the hardware is the cause, or returns advice.
    rule_out_hardware: Callable[[Difference], str] = lambda _: ""
    exact: bool | None = False  # None until it is shown.
    _unproven: str | None = None  # What only steps that run again can make up for.
    _loaded: str | None = None  # What `examine` found to be as it was saved.

    @property
    def accepts(self) -> bool:
        return self.on_mismatch != "stop"

    def examine(
        self,
        continuation: Continuation,
        *,
        step: int,
        loaded: Mapping[str, str],
        code: Code,
        take_probe: Callable[[bool], Probe | None],
        portable: bool,
    ) -> Difference | None:
        """Compare the `loaded` digests and the code with those that were saved, and redo the probe.

        `take_probe` is told whether to run the compiled model. Collective.
        """
        evidence = continuation.saved.evidence
        self._unproven = "the checkpoint has no digests"
        if not (saved := evidence.digests) or not loaded:
            return None
        for name, digest in loaded.items():
            if digest != saved[name]:
                return Difference(step, name, f"its digest is {digest}, not {saved[name]}", digest)
        is_new_run = continuation.restarts_count or continuation.inherited
        if not is_new_run and (edited := edits(evidence.code or {}, code)):
            return Difference(step, "code", f"there are edits to {' and to '.join(edited)}", code)
        checked = " and ".join(loaded)
        self._unproven = "the checkpoint has no losses to test your code by" if code else None
        then = None if continuation.reasons else evidence.probe
        if then and (now := take_probe(then["compiled"])):
            for cause in ("data", "learning rate"):
                if now[cause] != then[cause]:
                    detail = f"the next step's is {now[cause]}, not {then[cause]}"
                    return Difference(step, cause, detail, now)
            # Only `portable` promises that every rank's device gives the same bits.
            if now != then or (now["losses"][1:] and portable):
                cause, detail = _explain_losses(now, then, take_probe)
                return Difference(step, cause, detail, now)
            checked += ", and the next step's data, learning rate and first losses,"
            self._unproven = None
        if code and evidence.code is None:
            self._unproven = "the checkpoint has no digests of your code"
        self._loaded = f"the {checked} are as they were saved"
        return None

    def begin(self, step: int, *, unchanged: bool) -> None:
        """Say what `examine` has shown, and what is still to be."""
        self.exact = None if unchanged else False
        if self._loaded:
            self._verified(step, self._loaded)
        if self.exact is None:
            log.info("Not yet shown to be the same run: %s.", "; ".join(self.open_questions()))

    def open_questions(self) -> list[str]:
        """What keeps the resume from being called exact, where it may be."""
        own = [self._unproven] if self._unproven else []
        if steps := list(self.expected_rows):
            own = [f"{_in_words(steps)} must run again with the same bits"]
        return own + [reason for doubt in self.doubts for reason in doubt()]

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

    def forget(self) -> None:
        """The rows that were to be compared are set aside."""
        self.expected_rows, self.verified_steps = {}, []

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
        on_hardware = self.rule_out_hardware(difference)
        self._record(difference, **fields)
        advice = "Undo what changed; `olmo-resume verify` with this config finds unsaved state"
        if difference.cause == "code":
            advice = "Put the code back"
        elif difference.cause in ("weights", "optimizer") and not fields:
            advice = "Name an earlier checkpoint as --load_path, without try_load_latest_save"
        return TrainingError(
            f"{_describe(difference)} {advice}. {on_hardware}Or, to go on as it is, {_ACCEPT}."
        )

    def _record(self, difference: Difference, **fields: Any) -> None:
        self.exact, (step, cause, detail, _) = False, difference
        self.recorder.event("check", step, result="mismatch", cause=cause, detail=detail, **fields)


def _explain_losses(
    now: Probe, then: Probe, take_probe: Callable[[bool], Probe | None]
) -> tuple[str, str]:
    if now["modules in evaluation mode"] != then["modules in evaluation mode"]:
        return "hidden state", "modules were left in evaluation mode, which no checkpoint holds"
    several = len(now["losses"]) > 1 or len(then["losses"]) > 1
    if several or take_probe(now["compiled"]) != now:
        return "randomness", "one microbatch gives other losses from rank to rank or run to run"
    return "hidden state", "the same weights and data give other losses than before the stop"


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


def earlier_rows(
    saved: SavedRun, plan: FolderPlan, catalog: Catalog, folder: Path
) -> dict[int, dict[str, Any]]:
    """Rows to compare with, from this folder's log or from the one beside the checkpoint."""
    if not plan.continues:
        beside = Path(saved.location).resolve().parent
        leads = not is_url(saved.location) and log_leads_to(beside, saved)
        return rows_to_expect(beside, saved.step) if leads else {}
    # A new branch repeats the steps of the checkpoint's own, as far as the log is on that.
    tree = catalog.tree
    branch = tree.branch_of(saved.head) if plan.new and saved.head else tree.tip(plan.run_id)
    last = logs.Label(run_tag(plan.run_id), branch).shared_steps(logs.label_of(folder), tree)
    return {step: row for step, row in rows_to_expect(folder, saved.step).items() if step <= last}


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
