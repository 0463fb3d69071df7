"""Which parameters decay, by OLMo's rules."""

from collections.abc import Iterable
from typing import NamedTuple

from olmo_resume.config import OptimizerConfig


class Group(NamedTuple):
    names: list[str]
    weight_decay: float


def _decays(name: str, config: OptimizerConfig) -> bool:
    module, kind = name.split(".")[-2:]
    legacy = config.no_decay_norm_and_bias
    if kind == "bias" or module == "ln_f" or module.endswith("norm"):
        return config.decay_norm_and_bias if legacy is None else not legacy
    if module in ("wte", "wpe"):
        return config.decay_embeddings if legacy is None else not legacy
    return True


def parameter_groups(names: Iterable[str], config: OptimizerConfig) -> list[Group]:
    """The decayed group, then the undecayed one. An empty group is left out."""
    ordered = sorted(names)
    decayed = Group([name for name in ordered if _decays(name, config)], config.weight_decay)
    spared = Group([name for name in ordered if not _decays(name, config)], 0.0)
    return [group for group in (decayed, spared) if group.names]
