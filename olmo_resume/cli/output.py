"""How every command writes JSON and sizes."""

import json
from typing import Any

from olmo_resume.storage.files import spell_out_floats


def as_json(value: Any, *, indent: int | None = 2) -> str:
    """Strict JSON: NaN, the infinities and paths are given as text."""
    return json.dumps(spell_out_floats(value), indent=indent, allow_nan=False, default=str)


def as_size(size_bytes: int) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    if not power:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB"
