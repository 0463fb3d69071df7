"""Settings that act once, at the first start that sees them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from olmo_resume.config import TrainConfig
from olmo_resume.data.index import DataIndex
from olmo_resume.errors import ConfigError
from olmo_resume.optim.optimizer import Optimizer
from olmo_resume.trainer.data.edits import carry_over
from olmo_resume.trainer.state import Timetable, TrainState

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


def restarts_the_count(acting: Mapping[str, Any]) -> bool:
    return "restore_dataloader" in acting or "reset_trainer_state" in acting


def apply(
    acting: Mapping[str, Any],
    state: TrainState,
    timetable: Timetable,
    optimizer: Optimizer,
    earlier_data: DataIndex,
) -> None:
    """Act on a state that has just been loaded or made, and that counts in `earlier_data`."""
    if restarts_the_count(acting):
        size = state.steering.microbatch_size
        state.reset()
        earlier_data = timetable.data.index
        state.steering.microbatch_size = size
    if "reset_optimizer_state" in acting:
        optimizer.reset()
        state.skip_history.reset()
        if "reset_trainer_state" not in acting:
            state.steering.optimizer_reset = [state.progress.step, state.progress.tokens]
    if acting.get("epoch", state.progress.epoch) != state.progress.epoch:
        if state.mixture.current:
            raise ConfigError(
                f"epoch: {acting['epoch']} cannot act on a mixture, in which each file has its own "
                "place. Remove it, or pass over batches with fast_forward_batches."
            )
        state.progress = replace(state.progress, epoch=acting["epoch"], position=0)
    carry_over(timetable.data, state, earlier_data)
    if batches := acting.get("fast_forward_batches"):
        state.progress = timetable.after_skipping(state.progress, batches)
    state.steering.one_shots = set_in(timetable.config)
