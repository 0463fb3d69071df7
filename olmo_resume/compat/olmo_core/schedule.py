"""OLMo-core's schedulers as ours. One that we lack is left to the library, as `olmo_core`."""

import dataclasses
from enum import Enum
from typing import Any

from olmo_resume.compat.olmo_core.configs import Json, Unsupported, decode

KEY = "train_module.scheduler"
_OURS = {
    "CosWithWarmup": "cosine_with_warmup",
    "LinearWithWarmup": "linear_with_warmup",
    "ConstantWithWarmup": "constant_with_warmup",
    "WSD": "wsd",
}
_RATES = ("warmup_min_lr", "decay_min_lr", "start_lr", "end_lr")


def translate(section: Any, peak: float, ends: dict[str, int]) -> Json:
    """`ends` has the run's length in steps and in tokens."""
    theirs = None if section is None else decode(section, KEY)
    if theirs is not None and (theirs.lr_field, theirs.initial_lr_field) != ("lr", "initial_lr"):
        raise Unsupported(f"{KEY}.lr_field", f"schedules {theirs.lr_field}, not the rate")
    if theirs is None or (kind := type(theirs).__name__) == "ConstantScheduler":
        return {"name": "constant"}
    units = str(theirs.units)
    by_library = {"name": "olmo_core", "units": units, "olmo_core": _plain(theirs)}
    if kind not in _OURS:
        return by_library
    own_end = getattr(theirs, "t_max", None)
    end = ends[units] if own_end is None else own_end
    warmup = round(end * theirs.warmup_fraction) if theirs.warmup is None else theirs.warmup
    values = {"name": _OURS[kind], "units": units, "t_warmup": warmup}
    values |= {"warmup_min_lr": theirs.warmup_min_lr, "t_max": own_end}
    if kind == "WSD":
        decay = round(end * theirs.decay_fraction) if theirs.decay is None else theirs.decay
        # Theirs goes on falling in a last batch that passes the end.
        passes = units == "tokens" and ends["tokens_seen"] > end and theirs.decay_min_lr
        if passes or warmup + decay > end:
            return by_library
        return values | {"t_decay": decay, "alpha_f": theirs.decay_min_lr / peak}
    return values | ({"alpha_f": theirs.alpha_f} if hasattr(theirs, "alpha_f") else {})


def is_proportional(section: Any) -> bool:
    """Whether a group with twice the peak has twice the rate throughout."""
    if isinstance(section, dict):
        absolute = any(map(section.get, _RATES)) or "lr_min" in section
        return not absolute and is_proportional(list(section.values()))
    return not isinstance(section, list) or all(map(is_proportional, section))


def _plain(value: Any) -> Any:
    """Without its defaults, and with a registered `type` in place of a class's name."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value.value if isinstance(value, Enum) else value
    named = {"type": name} if (name := getattr(value, "registered_name", None)) else {}
    return named | {
        each.name: _plain(getattr(value, each.name))
        for each in dataclasses.fields(value)
        if each.init and each.name != "units" and getattr(value, each.name) != each.default
    }
