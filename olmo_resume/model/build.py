"""The one place that asks whose model a config describes."""

from olmo_resume.config import TrainConfig
from olmo_resume.model.builtin import TransformerSpec
from olmo_resume.model.custom.adapter import ModuleSpec
from olmo_resume.model.spec import ModelSpec


def build_spec(config: TrainConfig) -> ModelSpec:
    """It allocates no weights, and needs no other rank."""
    return ModuleSpec(config) if config.model.custom else TransformerSpec(config)
