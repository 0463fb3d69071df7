"""Any causal language model of `transformers`, for `model.custom`."""

import inspect
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError, StorageError, require
from olmo_resume.model.custom import origins
from olmo_resume.storage import hub

log = logging.getLogger(__name__)

_PUBLISHED_AT = "_published_at"
_OF_ANY_MODEL = {"attn_implementation", "experts_implementation", "bos_token_id", "pad_token_id"}


@hub.one_commit_each()
def from_transformers(
    config: TrainConfig,
    name: str | None = None,
    model_type: str | None = None,
    pretrained: bool = False,
    **settings: Any,
) -> nn.Module:
    """Build the model of a hub `name` or folder, or of a `model_type` such as "mixtral".

    `settings` replace those of its `config.json`. With `pretrained`, it starts from the weights
    that `name` holds. A router's balancing loss is switched on.
    """
    theirs = transformers_config(config, name, model_type, pretrained, **settings)
    from transformers import AutoModelForCausalLM

    with _refusing(name or model_type):
        if pretrained:
            folder, place = model_folder(str(name), weights=True)
            model = AutoModelForCausalLM.from_pretrained(
                folder, config=theirs, dtype="auto", trust_remote_code=False
            )
            setattr(model.get_input_embeddings(), _PUBLISHED_AT, place)
        else:
            model = AutoModelForCausalLM.from_config(
                theirs, dtype=torch.float32, trust_remote_code=False
            )
    if name and not pretrained:
        log.info("%s starts from random weights. For its own, set pretrained: true.", name)
    origins.mark(model)
    return model.train()


def published_at(model: nn.Module) -> list[str]:
    """Where the pretrained embeddings in a model came from, however it has been wrapped since."""
    return [
        getattr(each, _PUBLISHED_AT) for each in model.modules() if hasattr(each, _PUBLISHED_AT)
    ]


def model_folder(name: str, *, weights: bool = False) -> tuple[str, str]:
    """A local folder with the model's files, and a lasting name for them."""
    if os.path.exists(path := os.path.expanduser(name)):
        return path, os.path.abspath(path)
    if not re.fullmatch(r"(hf://)?\w[\w.-]*(/\w[\w.-]*)?(@.+)?", name):
        raise ConfigError(f"model.custom.args.name: there is no folder {name}. Check the path.")
    try:
        snapshot = hub.Snapshot.of(name, "config.json")
        folder = snapshot.file("config.json").parent
    except FileNotFoundError as answer:
        if "Offline" in str(answer):
            raise StorageError(
                f"Cannot fetch {name} from the hub, since HF_HUB_OFFLINE is set. Unset it, or give "
                "a local folder as model.custom.args.name."
            ) from None
        raise ConfigError(
            f"model.custom.args.name: {name} is no folder, and the Hugging Face Hub gives no such "
            f"model ({answer}). Check the name and HF_TOKEN."
        ) from None
    snapshot.optional("generation_config.json")
    if weights:
        snapshot.weights()
    return str(folder), f"{hub.SCHEME}{snapshot}"


def transformers_config(
    config: TrainConfig,
    name: str | None = None,
    model_type: str | None = None,
    pretrained: bool = False,
    **settings: Any,
) -> Any:
    """The config of the model that `from_transformers` builds from these arguments."""
    require("from_transformers", "transformers", "transformers")
    from transformers import AutoConfig

    if (name is None) == (model_type is None) or (pretrained and name is None):
        raise ConfigError(
            "model.custom.args needs either a name, which pretrained may go with, or a model_type."
        )
    with _refusing(name or model_type):
        if name is None:
            base, ours = AutoConfig.for_model(str(model_type)), config.model
            values = {"vocab_size": ours.embedding_rows, "eos_token_id": ours.eos_token_id}
            settings = values | dict.fromkeys(("bos_token_id", "pad_token_id")) | settings
        else:
            base = AutoConfig.from_pretrained(model_folder(name)[0], trust_remote_code=False)
    known = {*base.to_dict(), *base.attribute_map, *inspect.signature(type(base)).parameters}
    if unknown := sorted(settings.keys() - known - _OF_ANY_MODEL):  # It would ignore them.
        raise ConfigError(
            f"model.custom.args: {base.model_type} has no setting {unknown[0]}. "
            f"It has {', '.join(sorted(base.to_diff_dict()))}."
        )
    if settings.get("router_aux_loss_coef", getattr(base, "router_aux_loss_coef", 0)):
        settings = {"output_router_logits": True} | settings
    with _refusing(name or model_type):
        return type(base)(**(base.to_dict() if name else {}) | settings)


@contextmanager
def _refusing(model: str | None) -> Iterator[None]:
    from huggingface_hub.errors import StrictDataclassError

    try:
        yield
    except (OSError, ValueError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"model.custom.args: transformers cannot build {model} ({cause}). "
            "Check the name and the settings."
        ) from None
