"""Any of OLMo-core's schedules, computed by that library."""

import functools
import json
import logging
import os
import warnings
from types import ModuleType
from typing import Any

from olmo_resume.errors import ConfigError, require


@functools.cache
def import_olmo_core() -> ModuleType:
    """Import it without its moving Triton's cache, or listing the GPU packages that it lacks."""
    require("Following an OLMo-core checkpoint or schedule", "ai2-olmo-core", "olmo_core")
    logging.getLogger("olmo_core.nn").setLevel(logging.ERROR)
    os.environ.setdefault("OLMO_DISABLE_PER_RANK_TRITON_CACHE", "1")
    import olmo_core.optim

    return olmo_core


def learning_rate(settings: dict[str, Any], peak: float, now: int, end: int) -> float:
    text = json.dumps(settings)
    if '"_CLASS_"' in text:  # The library would import whatever that names.
        raise ConfigError("scheduler.olmo_core takes no _CLASS_. Name the schedule by its `type`.")
    if '"units"' in text:
        raise ConfigError("scheduler.olmo_core takes no units. Set scheduler.units.")
    import_olmo_core()
    if settings.get("type") == "sequential":  # The last batch of tokens may pass the end.
        now = min(now, end)
    try:
        with warnings.catch_warnings(action="ignore"):
            return max(float(_scheduler(text).get_lr(peak, now, end)), 0.0)
    except Exception as error:  # The library refuses settings in many ways, even by assertion.
        raise ConfigError(
            f"OLMo-core cannot compute scheduler.olmo_core ({type(error).__name__}: {error}). "
            "Give the `type` and the fields of one of its schedulers."
        ) from None


@functools.lru_cache(16)
def _scheduler(text: str) -> Any:
    return import_olmo_core().optim.Scheduler.from_dict(json.loads(text))
