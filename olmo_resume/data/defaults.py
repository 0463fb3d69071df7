"""The settings whose defaults depend on what the files hold."""

from dataclasses import replace

from olmo_resume.config import TrainConfig
from olmo_resume.data.index import DataIndex


def with_data_defaults(config: TrainConfig, index: DataIndex) -> TrainConfig:
    """Chats are packed, and their loss is a mean over the targets. `index` is of its data."""
    if not index.holds_chats:
        return config
    denominator = "targets" if config.loss_denominator == "auto" else config.loss_denominator
    return replace(
        config, data=replace(config.data, packing=index.packed), loss_denominator=denominator
    )
