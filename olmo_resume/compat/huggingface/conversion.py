"""From the tensors of a `transformers` model in memory to those that `save_pretrained` writes.

Other programs read only the second form, in which each expert, for one, has tensors of its own.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.output import bytes_of, lazy_tensor, written_dtype
from olmo_resume.compat.torch_file import LazyTensor

_LAYER = re.compile(r".*?\.\d+\.|")


def empty_model(config: Any) -> Any:
    """On the meta device. A kernel that the config names might be fetched from the hub, and run."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )


def tensors_of(model: Any) -> dict[str, Tensor]:
    """Those that a checkpoint holds of it: a tied one only under its first name."""
    kept = model.state_dict()
    return {n: each for n, each in (*model.named_parameters(), *model.named_buffers()) if n in kept}


def as_saved(
    model: Any, source: Source, names: Mapping[str, str], dtype: str | None
) -> dict[str, LazyTensor]:
    """`names` has the checkpoint's name for each of the model's. One layer is held at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    layers: dict[str, dict[str, Tensor]] = {}
    for name, empty in tensors_of(model).items():
        kind = getattr(torch, written_dtype(source, names[name], dtype))
        layers.setdefault(_LAYER.findall(name)[0], {})[name] = empty.detach().to(kind)

    @lru_cache(maxsize=1)
    def converted(layer: str) -> dict[str, Tensor]:
        values = {n: source.read(names[n]).reshape(each.shape) for n, each in layers[layer].items()}
        return revert_weight_conversion(model, values)

    def chunks(layer: str, name: str, dtype: str) -> Iterator[memoryview]:
        yield bytes_of(converted(layer)[name], dtype, name)

    tensors = {}
    for layer, empties in layers.items():
        unchanged = {id(empty): names[name] for name, empty in empties.items()}
        for name, empty in revert_weight_conversion(model, empties).items():
            shape = tuple(empty.shape)
            kind = str(empty.dtype).removeprefix("torch.")
            if saved := unchanged.get(id(empty)):
                tensors[name] = replace(lazy_tensor(source, saved, dtype), shape=shape)
            else:
                tensors[name] = LazyTensor(kind, shape, partial(chunks, layer, name, kind))
    return tensors
