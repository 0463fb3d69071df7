"""Has OLMo-core read the sections of its own `config.json`, and keeps what cannot be followed."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from olmo_resume.optim.olmo_core_schedule import import_olmo_core

Json = dict[str, Any]

# The library imports whatever a `_CLASS_` names, so it is shown these and no others.
_CLASSES = {
    "nn.transformer.config": "TransformerConfig TransformerBlockConfig",
    "nn.attention": "AttentionConfig SlidingWindowAttentionConfig",
    "nn.feed_forward": "FeedForwardConfig",
    "nn.layer_norm": "LayerNormConfig",
    "nn.lm_head": "LMHeadConfig",
    "nn.rope": (
        "RoPEConfig ABFRoPEScalingConfig PIRoPEScalingConfig StepwiseRoPEScalingConfig "
        "YaRNRoPEScalingConfig"
    ),
    "data.data_loader": "NumpyDataLoaderConfig",
    "data.numpy_dataset": "NumpyFSLDatasetConfig NumpyPackedFSLDatasetConfig InstanceFilterConfig",
    "data.source_mixture": "SourceMixtureConfig SourceMixtureList SourceMixtureDatasetConfig",
    "data.tokenizer": "TokenizerConfig",
    "optim.adam": "AdamConfig",
    "optim.adamw": "AdamWConfig SkipStepAdamWConfig",
    "optim.config": "OptimGroupOverride",
    "optim.scheduler": (
        "ConstantScheduler ConstantWithWarmup LinearWithWarmup InvSqrtWithWarmup CosWithWarmup "
        "HalfCosWithWarmup CosWithWarmupAndLinearDecay WSD WSDS PowerLR ExponentialScheduler "
        "SequentialScheduler ComposableScheduler ComposableSchedulerStage OverrideDecay"
    ),
}
_KNOWN = {
    name: f"olmo_core.{module}.{name}"
    for module, names in _CLASSES.items()
    for name in names.split()
}


class Obstacle(NamedTuple):
    """A setting that cannot be followed."""

    key: str  # In `config.json`.
    problem: str
    instead: str | None = None  # What happens if it is ignored, where it can be.

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class Unsupported(Exception):
    """Ends the reading of a section. Its arguments are an obstacle's key and problem."""


@dataclass
class Findings:
    obstacles: list[Obstacle] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def refuse(self, key: str, problem: str, instead: str | None = None) -> None:
        if all(key != each.key for each in self.obstacles):
            self.obstacles.append(Obstacle(key, problem, instead))


def class_name(section: Json) -> str:
    """OLMo-core's own classes by their bare names, which outlast its moving them."""
    name = str(section.get("_CLASS_"))
    return name.rpartition(".")[2] if name.startswith("olmo_core.") else name


def decode(section: Any, key: str) -> Any:
    """The library's own object for this section."""
    if not isinstance(section, dict) or "_CLASS_" not in section:
        raise Unsupported(key, "is missing, or does not name its class")
    vetted = _vetted(section, key)
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_olmo_core().config.Config.from_dict(vetted)
    except Exception as error:  # Its own, its decoder's, or any from a class's checks.
        reason = " ".join(str(error).split())[:300]
        raise Unsupported(key, f"cannot be read by the installed ai2-olmo-core: {reason}") from None


def _vetted(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_vetted(item, f"{key}.{place}") for place, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    own: Json = {}
    if "_CLASS_" in value:
        if (name := class_name(value)) not in _KNOWN:
            raise Unsupported(key, f"is a {name[:200]}")
        own["_CLASS_"] = _KNOWN[name]
        if value.keys() & {"decay", "decay_steps"} and ".scheduler." in _KNOWN[name]:
            # Nulls are not saved, and this one's default cannot stand beside a length.
            own["decay_fraction"] = value.get("decay_fraction")
    return {name: _vetted(item, f"{key}.{name}") for name, item in value.items()} | own


def only(config: Any, key: str, handled: str) -> None:
    """Refuse any other field that is set, so that a later release's new ones are not missed."""
    for each in dataclasses.fields(config):
        value = getattr(config, each.name)
        unset = value == each.default or (each.default is None and value is False)
        if each.name not in handled.split() and not unset:
            raise Unsupported(f"{key}.{each.name}", f"is {shown(value)}")


def shown(value: Any) -> str:
    if isinstance(value, dict) and "_CLASS_" in value:
        return f"a {class_name(value)[:200]}"
    return f"a {type(value).__name__}" if dataclasses.is_dataclass(value) else str(value)[:200]
