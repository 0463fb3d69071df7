"""Find where two runs of one step part, in the order in which a step does its work."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# What differs first explains the rest: other data give another loss, and so other weights.
_CAUSES = (
    ("data/digest", "data"),
    ("data/", "data"),
    ("train/masked_instances", "data"),
    ("optim/learning_rate", "learning rate"),
    ("train/CrossEntropyLoss", "forward"),
    ("train/", "forward"),
    ("optim/total_grad_norm", "gradient"),
    ("optim/", "optimizer"),
    ("state/optimizer_digest", "optimizer"),
    ("state/weights_digest", "weights"),
    ("state/", "weights"),
)
# These two can differ between equal runs: files may move, and the key is one rank's count.
_IGNORED = ("data/sources", "train/masked_instances_local_rank")


class Mismatch(NamedTuple):
    cause: str
    key: str
    expected: Any
    found: Any


def causal_order(key: str) -> int | None:
    """The key's place in a step's work, or None if equal runs may differ in it."""
    if key in _IGNORED:
        return None
    return next((i for i, (prefix, _) in enumerate(_CAUSES) if key.startswith(prefix)), None)


def first_mismatch(expected_row: Mapping[str, Any], row: Mapping[str, Any]) -> Mismatch | None:
    """The earliest value that both rows hold and that differs in any bit. NaN equals NaN."""
    differing = [
        (order, key)
        for key, expected in expected_row.items()
        if key in row and not _same(expected, row[key]) and (order := causal_order(key)) is not None
    ]
    if not differing:
        return None
    order, key = min(differing)
    return Mismatch(_CAUSES[order][1], key, expected_row[key], row[key])


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return a.hex() == b.hex()
    return bool(a == b)
