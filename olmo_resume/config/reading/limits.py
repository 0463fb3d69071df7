"""Refuses numbers that would overflow, or take for ever, long before they could.

It is for what a user writes. A checkpoint's settings have shown that they work, and are not asked.
"""

import re
from typing import Any

from olmo_resume.config.fields import MAX_BATCHES, MAX_STAGES, section_of, settings_of
from olmo_resume.config.keys import Keys, is_under, setting_at, type_at
from olmo_resume.config.reading.origins import Origins, shown
from olmo_resume.config.reading.typed import as_number
from olmo_resume.config.secrets import leaves


def check_limits(values: dict[str, Any], origins: Origins) -> None:
    """`values` are resolved, but not yet converted."""
    if isinstance(stages := values["stages"], list) and len(stages) > MAX_STAGES:
        problem = f"has {len(stages):,} entries, and the limit is {MAX_STAGES}. Merge some."
        raise origins.error(("stages",), problem)
    for keys, value in leaves(values):
        if is_under(keys, ("data", "skip")):
            limit, texts = MAX_BATCHES, re.split("[:-]", str(value))
        elif as_number(str(value)) and (limit := _limit_of(setting_at(keys))):
            texts = [str(value)]
        else:
            continue
        if any(abs(number) > limit for number in filter(None, map(as_number, texts))):
            most = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"
            raise origins.error(keys, f"is {shown(value)}, and the limit is {most}. Lower it.")


def _limit_of(keys: Keys) -> Any:
    """An item of a list has the list's."""
    *parent, name = keys[:-1] if isinstance(keys[-1], int) else keys
    section = section_of(type_at(tuple(parent)))
    setting = settings_of(section).get(str(name)) if section else None
    return setting.rules.limit if setting else None
