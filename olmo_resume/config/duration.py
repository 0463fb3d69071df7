"""The three ways to say how long a run is."""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

from olmo_resume.errors import ConfigError

_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?(?:[eE]\+?[0-9]{1,2})?)\s*(T|ep|)")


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
