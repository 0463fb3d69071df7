"""The three ways to say how long a run is, and lengths of time."""

import math
import re
from decimal import Decimal
from typing import Literal, NamedTuple

from olmo_resume.errors import ConfigError
from olmo_resume.progress import Progress

_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?(?:[eE]\+?[0-9]{1,2})?)\s*(T|ep|)")
_TIME = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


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


def has_reached(progress: Progress, point: int | str) -> bool:
    """Whether a stage with this `at` applies to the next step."""
    amount, unit = parse_duration(point)
    return (progress.step if unit == "steps" else progress.tokens) >= amount


def parse_seconds(value: str) -> float:
    """Read `90s`, `1h30m`, `2 hours` or `0:30:00`. A bare number could be taken for steps."""
    text = value.strip().lower()
    if clock := _CLOCK.fullmatch(text):
        text = "{}h{}m{}s".format(*clock.groups())
    parts = _TIME.findall(text)
    seconds = sum(float(amount) * _SECONDS.get(unit, math.nan) for amount, unit in parts)
    if _TIME.sub("", text) or not seconds > 0:
        raise ConfigError(
            f"{value[:60]!r} is not a length of time. Write one above zero with its unit, such as "
            "90s, 30m or 1h30m. For steps, use save_interval."
        )
    return seconds
