"""`model.moe`, to and from the config.json and the tensors of a family that has experts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface.mapping import Experts
from olmo_resume.compat.stored import Stored
from olmo_resume.config import ModelConfig
from olmo_resume.errors import ConfigError
from olmo_resume.model.sizes import buffer_shapes, plain_mlp_width

Json = dict[str, Any]
_COUNT_KEYS = ("num_experts", "num_local_experts")
_Z_LOSS = "router_z_loss_coef"  # These families carry it along, and do not read it.
_STACKED = re.compile(r"(model\.layers\.\d+)\.mlp\.experts\.(gate_up_proj|down_proj)")
_MOST_EXPERTS = 1 << 17  # In all layers. Each has tensors of its own, which must be listed.


def to_hf_config(model: ModelConfig, layout: Experts) -> Json:
    moe = model.moe
    assert moe is not None
    config: Json = {
        layout.count_key: moe.experts,
        layout.width_key: model.mlp_width // 2,
        "num_experts_per_tok": moe.top_k,
        "router_aux_loss_coef": moe.balance_loss / _strength(layout, moe.top_k),
        _Z_LOSS: moe.z_loss,
    }
    if not layout.always_renormalizes:
        config["norm_topk_prob"] = moe.renormalize
    if layout.has_dense_layers:
        dense = sorted(set(moe.dense_layers))
        width = plain_mlp_width(model, dense[0]) if dense else moe.top_k * model.mlp_width
        config |= {"mlp_only_layers": dense, "decoder_sparse_step": 1}
        config["intermediate_size"] = width // 2
    return config


def with_both_counts(config: Json) -> Json:
    """`transformers` takes the number of experts under either key."""
    stated = [config[key] for key in _COUNT_KEYS if key in config]
    return config | dict.fromkeys(_COUNT_KEYS, stated[-1]) if stated else config


def from_hf_config(config: Json, layout: Experts) -> Json:
    """The `model` settings that it states. `config` has its family's defaults filled in."""
    config = {"decoder_sparse_step": 1} | config
    for key in (layout.count_key, layout.width_key, "num_experts_per_tok", "decoder_sparse_step"):
        if type(config[key]) is not int or config[key] < 1:
            raise ConfigError(f"its {key} is {config[key]!a}, which is no size for a model")
    if config[layout.count_key] * config["num_hidden_layers"] > _MOST_EXPERTS:
        raise ConfigError(f"its layers have more than {_MOST_EXPERTS:,} experts together")
    top_k, width = config["num_experts_per_tok"], 2 * config[layout.width_key]
    factor = config["router_aux_loss_coef"] or 0.0
    if type(factor) not in (int, float):
        raise ConfigError(f"its router_aux_loss_coef is {factor!a}, which is no number")
    moe = {
        "experts": config[layout.count_key],
        "top_k": top_k,
        "scores": "softmax",
        "renormalize": layout.always_renormalizes or bool(config.get("norm_topk_prob")),
        "shared_experts": 0,
        "dense_layers": _dense_layers(config) if layout.has_dense_layers else [],
        "balance_loss": _rounded(factor * _strength(layout, top_k)),
        "z_loss": config.get(_Z_LOSS, layout.z_loss),
    }
    if moe["dense_layers"] and 2 * config["intermediate_size"] != top_k * width:
        moe["dense_hidden_size"] = 2 * config["intermediate_size"]
    return {"mlp_hidden_size": width, "moe": moe}


def _dense_layers(config: Json) -> list[int]:
    listed, step = config.get("mlp_only_layers") or [], config["decoder_sparse_step"]
    return [n for n in range(config["num_hidden_layers"]) if n in listed or (n + 1) % step]


def _strength(layout: Experts, top_k: int) -> int:
    """Our `balance_loss`, over their `router_aux_loss_coef`."""
    return top_k if layout.balances_as_transformers else 1


def _rounded(factor: float) -> float:
    """So that a factor comes back from a division and a product as it was typed."""
    return float(f"{factor:.12g}")


def notes(config: Json, model: ModelConfig, layout: Experts) -> Iterator[str]:
    assert model.moe is not None
    if layout.balances_as_transformers and model.moe.balance_loss and model.moe.top_k > 1:
        yield (
            f"Its router_aux_loss_coef is as strong as a model.moe.balance_loss of "
            f"{model.moe.balance_loss:g}, since transformers does not divide its loss by top_k."
        )
    if config.get("router_jitter_noise"):
        yield "Its router_jitter_noise is not applied in training. That alters no inference."


def one_by_one(stored: dict[str, Stored], layout: Experts) -> dict[str, Stored]:
    """In the hub's layout, also if they were saved as `transformers` 5 holds them in memory."""
    up, gate, down = layout.up_gate_down
    found = {}
    for name, tensor in stored.items():
        stacked = _STACKED.fullmatch(name)
        if not stacked or len(tensor.shape) != 3 or tensor.shape[0] > _MOST_EXPERTS:
            found[name.replace(".mlp.gate.", f".{layout.module}.gate.")] = tensor
            continue
        matrices = (gate, up) if stacked[2] == "gate_up_proj" else (down,)
        experts, rows, columns = tensor.shape
        strides, rows = tensor.strides or (rows * columns, columns, 1), rows // len(matrices)
        for expert in range(experts):
            for place, matrix in enumerate(matrices):
                found[f"{stacked[1]}.{layout.module}.experts.{expert}.{matrix}.weight"] = replace(
                    tensor,
                    shape=(rows, columns),
                    offset=tensor.offset + expert * strides[0] + place * rows * strides[1],
                    strides=tensor.strides and strides[1:],
                )
    return found


def moved_biases(source: Source, model: ModelConfig) -> list[str]:
    """The routers' biases that favor some expert. No family of `transformers` can hold those."""
    biases = {name: source.read(f"model/{name}") for name in buffer_shapes(model)}
    return [name for name, bias in biases.items() if not bias.eq(bias[0]).all()]
