"""Why one stretch of steps is noisier than another: the batch, the data, or the restore."""

import math
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from olmo_resume.runs.columns import Columns, between, present
from olmo_resume.runs.timeline import Launch, Timeline
from olmo_resume.runs.variance import compare_variance, detrended_variance

CE, Z_LOSS = "train/CrossEntropyLoss", "train/ZLoss"
_MAKEUP = {
    "data/real_token_fraction": "the share of real tokens",
    "data/mean_document_length": "the mean document length",
}
KEYS = (CE, Z_LOSS, "data/batch_size", "data/masked_instances", "optim/updates", *_MAKEUP)
WINDOW_STEPS = 500  # Enough to tell half the batch size from chance.

Finding = dict[str, str]


def _finding(cause: str, detail: str) -> Finding:
    return {"cause": cause, "detail": detail}


def variances(a: Columns, b: Columns) -> dict[str, dict[str, Any]]:
    return {
        key: compare_variance(a[key], b[key])
        for key in (CE, Z_LOSS)
        if present(a[key]).any() and present(b[key]).any()
    }


def _shift(a: np.ndarray, b: np.ndarray) -> tuple[float, float] | None:
    """Both means, if they differ by a tenth and by far more than chance."""
    a = a[np.isfinite(a)]
    b = b[np.isfinite(b)]
    if min(len(a), len(b)) < 3:
        return None
    error = math.sqrt(a.var(ddof=1) / len(a) + b.var(ddof=1) / len(b))
    old = float(a.mean())
    new = float(b.mean())
    return (old, new) if abs(new - old) > max(5 * error, 0.1 * max(old, new)) else None


def data_findings(
    a: Columns, b: Columns, launch_a: Launch | None, launch_b: Launch | None
) -> list[Finding]:
    """What in b's batches, beside a's, changes the noise in the loss with no fault at all."""
    found = []
    sizes = [rows["data/batch_size"][rows["data/batch_size"] > 0] for rows in (a, b)]
    if len(sizes[0]) and len(sizes[1]):
        old, new = (float(np.median(column)) for column in sizes)
        if old != new:
            found.append(
                _finding(
                    "smaller batch" if new < old else "larger batch",
                    f"The batch went from {old:g} to {new:g} instances, "
                    f"which alone gives {old / new:.2g} times the variance.",
                )
            )
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = [rows["data/masked_instances"] / rows["data/batch_size"] for rows in (a, b)]
    if filtered := _shift(*shares):
        old, new = filtered
        found.append(
            _finding(
                f"{'more' if new > old else 'fewer'} filtered instances",
                f"The filter masks {new:.1%} of instances, not {old:.1%}. "
                "Each counts as a loss of zero, and their number varies from batch to batch.",
            )
        )
    shifts = [
        f"{words} went from {means[0]:.4g} to {means[1]:.4g}"
        for key, words in _MAKEUP.items()
        if (means := _shift(a[key], b[key]))
    ]
    if launch_a and launch_b and launch_a.start.data != launch_b.start.data:
        shifts.insert(0, "the token files differ")
    if shifts:
        found.append(_finding("changed data", f"The data is not the same: {'; '.join(shifts)}."))
    return found


def across_resumes(
    timeline: Timeline, rows: Columns, earlier: Columns | None = None
) -> list[dict[str, Any]]:
    """Compare the steps before and after each resume on the current history.

    A run that was loaded into a new folder has no steps before: `earlier` may hold them.
    """
    # A window may span exact resumes, but not one that changed something.
    bounds = sorted(launch.step for launch in timeline.current if _changed(launch))
    results = []
    for launch in timeline.current:
        step = launch.step
        writer = timeline.launch_of(step)
        if launch.resume is None or (writer and writer.step >= step):
            continue  # A fresh start, or a resume that a rollback has undone.
        below = bisect_left(bounds, step)
        above = bisect_right(bounds, step)
        first = max([step - WINDOW_STEPS, *bounds[max(below - 1, 0) : below]])
        last = min([step + WINDOW_STEPS, *bounds[above : above + 1]])
        before = between(rows, first + 1, step)
        after = between(rows, step + 1, last)
        if not len(before["step"]) and earlier is not None:
            before = between(earlier, first + 1, step)
        findings = data_findings(before, after, writer, launch)
        if launch.changes:
            findings.append(_finding("changed setting", "; ".join(map(str, launch.changes))))
        findings += _restore_findings(launch, before, after, explained=bool(findings))
        results.append(
            {
                "step": step,
                "exact": launch.exact,
                "verified": launch.verified,
                "steps_before": len(before["step"]),
                "steps_after": len(after["step"]),
                "variance": variances(before, after),
                "findings": findings,
            }
        )
    return results


def _changed(launch: Launch) -> bool:
    return bool(launch.changes) or bool(launch.resume and launch.resume.reasons)


def _restore_findings(
    launch: Launch, before: Columns, after: Columns, *, explained: bool
) -> list[Finding]:
    assert launch.resume is not None
    checks = launch.named("check")
    faults = [
        f"The resume's own check failed at step {check.step}: {check.detail or check.cause}"
        for check in checks
        if check.result == "mismatch"
    ]
    if _changed(launch) and not faults:
        reasons = "" if launch.changes else "; ".join(launch.resume.reasons)
        return [_finding("inexact resume", reasons)] if reasons else []
    if len(before["step"]) and len(after["step"]):
        old, new = before["optim/updates"][-1], after["optim/updates"][0]
        if new < old:
            faults.append(f"The optimizer's update count fell from {old:g} to {new:g}.")
    if faults:
        return [_finding("faulty restore", " ".join(faults))]
    if not checks and not explained and (jump := _jump(before[CE], after[CE])):
        detail = f"The loss rose by {jump:.3g} with no change. `olmo-resume replay` can tell why."
        return [_finding("suspect restore", detail)]
    return []


def _jump(before: np.ndarray, after: np.ndarray) -> float | None:
    """The rise over the resume, where that is far beyond the noise before it."""
    if len(before) < 16 or len(after) < 3:
        return None
    rise = float(np.median(after[:5]) - np.median(before[-5:]))
    return rise if rise > 6 * math.sqrt(detrended_variance(before)) else None
