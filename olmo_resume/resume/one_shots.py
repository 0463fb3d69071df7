"""Settings that act once, at the first start that sees them."""

from collections.abc import Mapping
from typing import Any

from olmo_resume.config import TrainConfig

RESETS = ("reset_trainer_state", "restore_dataloader", "reset_optimizer_state")
_IDLE = {
    "reset_trainer_state": (False,),
    "restore_dataloader": (True,),
    "reset_optimizer_state": (False,),
    "epoch": (),
    "fast_forward_batches": (0,),
}


def set_in(settings: TrainConfig | Mapping[str, Any]) -> dict[str, Any]:
    """The one-shot settings that ask for something."""
    values = settings if isinstance(settings, Mapping) else vars(settings)
    found = {key: values.get(key) for key in _IDLE}
    return {key: value for key, value in found.items() if value not in (None, *_IDLE[key])}


def restarts_the_count(pending: Mapping[str, Any]) -> bool:
    return "restore_dataloader" in pending or "reset_trainer_state" in pending
