"""Where releases of `transformers` read the same Olmo3 config as different models."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch

from olmo_resume.compat.huggingface.mapping import FAMILIES
from olmo_resume.compat.huggingface.settings import FULL, SLIDING, Json
from olmo_resume.config import ModelConfig


def layout_warnings(model: ModelConfig, config: Json) -> Iterator[str]:
    """Of a config that is being read."""
    newer = config.get("rope_parameters") or {}
    if config["model_type"] != "olmo3" or newer.keys() & {FULL, SLIDING}:
        return
    other_base = model.rope_theta != FAMILIES["olmo3"].defaults["rope_theta"]
    if (other_base and (newer or any(model.windows))) or (newer and model.rope_scaling):
        yield (
            "Its config.json has one RoPE for all layers. As in OLMo-core, the base holds in each, "
            "and any scaling in those with full attention. transformers 5.24 puts its own defaults "
            "in their place, and gives other logits."
        )


def rope_warnings(model: ModelConfig, config: Json) -> Iterator[str]:
    """Of a config that is being written."""
    if config["model_type"] != "olmo3" or not any(model.windows):
        return
    if model.rope_under(1) != (model.rope_theta, None):
        yield (
            "The sliding layers have a RoPE of their own, which transformers 4 and early releases "
            "of 5 pass over in silence."
        )
    elif model.rope_scaling and find_spec("transformers") and _scales_sliding_layers(config):
        yield (
            "This model's rope_scaling is for its full-attention layers alone, but the installed "
            "transformers applies it to the sliding layers too, and will give other logits. "
            "Upgrade transformers."
        )


def _scales_sliding_layers(config: Json) -> bool:
    """Run one tiny sliding layer with the scaling and without."""
    import transformers

    if not hasattr(transformers, "Olmo3Model"):
        return False
    tiny: Json = {
        **{"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1},
        **{"num_attention_heads": 1, "num_key_value_heads": 1, "pad_token_id": None},
        **{"eos_token_id": None, "layer_types": [SLIDING], "initializer_range": 1.0},
        "max_position_embeddings": config["max_position_embeddings"],
    }
    outputs = []
    for scaling in (None, dict(config["rope_scaling"])):
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            tiny["rope_scaling"] = scaling
            layer = transformers.Olmo3Model(transformers.Olmo3Config(**tiny))
            outputs.append(layer(torch.arange(8)[None]).last_hidden_state)
    return not torch.equal(*outputs)
