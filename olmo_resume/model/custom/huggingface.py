"""Any causal language model of `transformers`, for `model.custom`."""

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError, StorageError, require
from olmo_resume.model.custom import origins

log = logging.getLogger(__name__)

_OF_ANY_MODEL = {"attn_implementation", "experts_implementation", "bos_token_id", "pad_token_id"}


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
            model = AutoModelForCausalLM.from_pretrained(
                os.path.expanduser(str(name)), config=theirs, dtype="auto", trust_remote_code=False
            )
        else:
            model = AutoModelForCausalLM.from_config(
                theirs, dtype=torch.float32, trust_remote_code=False
            )
    if name and not pretrained:
        log.info("%s starts from random weights. For its own, set pretrained: true.", name)
    origins.mark(model)
    return model.train()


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
            base = AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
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
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, StrictDataclassError

    try:
        yield
    except (OSError, ValueError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())[:300]
        below = error.__cause__
        status = below.response.status_code if isinstance(below, HfHubHTTPError) else 0
        if isinstance(below, LocalEntryNotFoundError) or status == 429 or status >= 500:
            raise StorageError(
                f"Cannot fetch {model} from the hub. Try again, or give a local folder as "
                "model.custom.args.name."
            ) from None
        raise ConfigError(
            f"model.custom.args: transformers cannot build {model} ({cause}). "
            "Check the name and the settings."
        ) from None
