"""The three ways to say how long a run is, and lengths of time."""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

from olmo_resume.errors import ConfigError

_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?(?:[eE]\+?[0-9]{1,2})?)\s*(T|ep|)")
_TIME = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(s|min|m|h|d)\s*")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Duration(NamedTuple):
    amount: int
    unit: Literal["steps", "tokens", "epochs"]


def parse_duration(value: int | str) -> Duration:
    """Read steps (`1000`, `1e4`), tokens (`2e12T`) or epochs (`2ep`)."""
    if match := _DURATION.fullmatch(str(value).strip().replace("_", "")):
        amount = Decimal(match[1])
        if amount == int(amount) and amount < 2**63:
            if match[2] == "T":
                return Duration(int(amount), "tokens")
            return Duration(int(amount), "epochs" if match[2] else "steps")
    raise ConfigError(
        f"{str(value)[:60]!r} is not a duration. "
        "Write a whole number of steps (1000), tokens (2e12T) or epochs (2ep)."
    )


def parse_seconds(value: str) -> float:
    """Read a time such as `90s`, `30m` or `1h30m`. A bare number could be taken for steps."""
    text = value.strip().lower()
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _TIME.findall(text))
    if _TIME.sub("", text) or not seconds:
        raise ConfigError(
            f"{value[:60]!r} is not a length of time. Write one above zero with its unit, such as "
            "90s, 30m or 1h30m. For steps, use save_interval."
        )
    return seconds
