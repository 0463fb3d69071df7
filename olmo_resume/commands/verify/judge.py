"""Holds one of `verify`'s interrupted runs against the straight one."""

import math
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.runs.compare import causal_order, first_mismatch
from olmo_resume.runs.history import read_events, read_rows
from olmo_resume.runs.variance import detrended_variance

IDENTICAL, CLOSE, DIFFERS = "identical", "close", "DIFFERS"
NOT_PROMISED, NOT_LOGGED = "not promised", "not logged"

_CE, _Z, _NORM = "train/CrossEntropyLoss", "train/ZLoss", "optim/total_grad_norm"
QUANTITIES = {
    "CE": _CE,
    "Z-loss": _Z,
    "CE variance": _CE,
    "Z-loss variance": _Z,
    "gradient norm": _NORM,
    "learning rate": "optim/learning_rate_group0",
    "data": "data/digest",
    "weights": "state/weights_digest",
    "optimizer": "state/optimizer_digest",
    "RNG": "",
}
# How far, relatively, a few steps may drift where only rounding is promised.
_TOLERANCES = {_CE: (0.01, "forward"), _Z: (0.02, "forward"), _NORM: (0.1, "gradient")}
_ALWAYS_EXACT = ("data/", "optim/learning_rate")
_OF_THE_MACHINE = ("throughput/", "System/", "data/", "train/")

Row = dict[str, Any]


def measure(folder: Path) -> dict[str, Any]:
    """Each quantity at the run's last step; variances over all its steps."""
    rows = list(read_rows(folder))
    values = {name: rows[-1].get(key) for name, key in QUANTITIES.items()}
    for name, key in QUANTITIES.items():
        if name.endswith("variance") and key in rows[-1]:
            values[name] = detrended_variance([row.get(key, math.nan) for row in rows])
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def difference(step: int, cause: str, detail: str) -> dict[str, Any]:
    return {"step": step, "cause": cause, "detail": detail}


def judge(
    straight: Path, other: Path, *, exact: bool, ranks: int | None, first_stop: int = 0
) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Return a word for each quantity, and the first difference that breaks the promise.

    `ranks` is the rank count if both runs had it throughout: only then are there generators
    to compare.
    """
    expected = list(read_rows(straight))
    found = list(read_rows(other))
    steps, found_steps = ([row["step"] for row in rows] for rows in (expected, found))
    if steps != found_steps:
        step = min(set(steps) ^ set(found_steps), default=steps[0])
        return {}, difference(step, "log", "the log does not hold each step once")
    pairs = list(zip(expected, found, strict=True))
    words = {name: _compare(pairs, key, exact) for name, key in QUANTITIES.items() if key}
    values = measure(straight)
    found_values = measure(other)
    for name in ("CE variance", "Z-loss variance"):
        if words[name] != NOT_LOGGED:
            unequal = DIFFERS if exact else NOT_PROMISED
            words[name] = IDENTICAL if values[name] == found_values[name] else unequal

    # The trainer's own checks come first: of two findings at a step, theirs is the sharper.
    differences = [
        difference(event["step"], event["cause"], event["detail"])
        for event in read_events(other)
        if event["event"] == "check" and event.get("result") == "mismatch"
    ]
    differences += filter(None, (_row_difference(*pair, exact) for pair in pairs))
    if exact:
        differences += _logged_differences(pairs, first_stop)
    words["RNG"] = NOT_PROMISED
    if ranks is not None:
        rank = _first_rank_with_other_generators(straight, other, ranks)
        words["RNG"] = IDENTICAL if rank is None else DIFFERS
        if rank is not None:
            detail = f"the generators that rank {rank} saved at the end are missing or differ"
            differences.append(difference(steps[-1], "randomness", detail))
    return words, min(differences, key=lambda each: each["step"], default=None)


def _compare(pairs: list[tuple[Row, Row]], key: str, exact: bool) -> str:
    if not any(key in row for pair in pairs for row in pair):
        return NOT_LOGGED
    if not any(first_mismatch({key: a.get(key)}, {key: b.get(key)}) for a, b in pairs):
        return IDENTICAL
    if exact or key.startswith(_ALWAYS_EXACT):
        return DIFFERS
    if key not in _TOLERANCES:
        return NOT_PROMISED
    return CLOSE if all(_is_close(a, b, key) for a, b in pairs) else DIFFERS


def _is_close(a: Row, b: Row, key: str) -> bool:
    if first_mismatch({key: a.get(key)}, {key: b.get(key)}) is None:
        return True
    return math.isclose(a.get(key, math.nan), b.get(key, math.nan), rel_tol=_TOLERANCES[key][0])


def _row_difference(expected: Row, found: Row, exact: bool) -> dict[str, Any] | None:
    absent = dict.fromkeys(filter(None, QUANTITIES.values()))  # A lost value is a difference.
    promised = {
        k: v for k, v in (absent | expected).items() if exact or k.startswith(_ALWAYS_EXACT)
    }
    if mismatch := first_mismatch(promised, absent | found):
        detail = f"{mismatch.key} is {mismatch.found!r}, not {mismatch.expected!r}"
        return difference(found["step"], mismatch.cause, detail)
    for key, (tolerance, cause) in _TOLERANCES.items():
        if not _is_close(expected, found, key):
            detail = f"{key} is {found.get(key)}, over {tolerance:.0%} from {expected.get(key)}"
            return difference(found["step"], cause, detail)
    return None


def _logged_differences(pairs: list[tuple[Row, Row]], first_stop: int) -> list[dict[str, Any]]:
    """In scores, and in what callbacks log. What differs with no stop at all is a timing."""
    differing = [
        (a["step"], key, a.get(key), b.get(key))
        for a, b in pairs
        for key in a | b
        if causal_order(key) is None and not key.startswith(_OF_THE_MACHINE)
        if repr(a.get(key)) != repr(b.get(key))
    ]
    timings = {key for step, key, *_ in differing if step <= first_stop}
    return [
        difference(step, "logged value", f"{key} is {found!r}, not {expected!r}")
        for step, key, expected, found in differing
        if key not in timings
    ]


def _first_rank_with_other_generators(a: Path, b: Path, ranks: int) -> int | None:
    first = open_checkpoint(str(a))
    second = open_checkpoint(str(b))
    for rank in range(ranks):
        state = first.rank_state(rank)
        if state is None or state != second.rank_state(rank):
            return rank
    return None
