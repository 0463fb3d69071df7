"""Ranges of batch numbers, as `data.skip` takes them."""

import re

from olmo_resume.errors import ConfigError

_RANGE = re.compile(r"\s*([0-9][0-9_]{0,23})\s*(?:[:-]\s*([0-9][0-9_]{0,23})\s*)?")


def parse_range(value: object) -> tuple[int, int]:
    """Read `10`, `"10:12"`, `"10-12"` or `[10, 12]` as a first and a last batch."""
    is_pair = isinstance(value, list | tuple) and len(value) in (1, 2)
    text = ":".join(map(str, value)) if is_pair else str(value)  # type: ignore[call-overload]
    if match := _RANGE.fullmatch(text):
        first, last = (int(end.replace("_", "")) for end in (match[1], match[2] or match[1]))
        if 1 <= first <= last:
            return first, last
    raise ConfigError(
        f"{text[:60]!r} is not a range of batches. "
        'Write 10, "10:12" or [10, 12], counting from 1, with the smaller number first.'
    )
