"""Any causal language model of `transformers`, for `model.custom`."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from olmo_resume.config import ModelConfig, TrainConfig
from olmo_resume.errors import ConfigError, StorageError, require
from olmo_resume.model.custom import origins
from olmo_resume.model.init import rows_near
from olmo_resume.storage import hub

log = logging.getLogger(__name__)

FROM_TRANSFORMERS = "olmo_resume.from_transformers"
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
            model = _pretrained(folder, theirs, config.seed)
            setattr(model.get_input_embeddings(), _PUBLISHED_AT, place)
        else:
            model = AutoModelForCausalLM.from_config(
                theirs, dtype=torch.float32, trust_remote_code=False
            )
    if name and not pretrained:
        log.info("%s starts from random weights. For its own, set pretrained: true.", name)
    origins.mark(model)
    return model.train()


def _pretrained(folder: str, theirs: Any, seed: int) -> Any:
    """With new rows for the tokens that `theirs` has beyond the published ones."""
    from transformers import AutoConfig, AutoModelForCausalLM

    published = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    of_text, old_rows = theirs.get_text_config(), published.vocab_size
    rows, of_text.vocab_size = of_text.vocab_size, old_rows
    if rows < old_rows:
        raise ConfigError(
            f"The vocabulary cannot shrink: the model in {folder} has {old_rows:,} rows, and "
            f"model.custom.args asks for {rows:,}. Take vocab_size out of them."
        )
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=theirs, dtype="auto", trust_remote_code=False
    )
    if rows > old_rows:
        # Its own way to the mean takes the covariance, which costs minutes at each start.
        model.resize_token_embeddings(rows, mean_resizing=False)
        ends = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
        for name, parameter in ends.named_parameters():
            if len(table := parameter.detach()) == rows:
                mean = (old := table[:old_rows].float()).mean(0)
                spread = (old - mean).abs().mean(0)
                new = range(old_rows, rows)
                table[old_rows:] = rows_near(mean, spread, key=f"{seed}/{name}", numbers=new)
    return model


def published_at(model: nn.Module) -> list[str]:
    """Where the pretrained embeddings in a model came from, however it has been wrapped since."""
    return [
        getattr(each, _PUBLISHED_AT) for each in model.modules() if hasattr(each, _PUBLISHED_AT)
    ]


@dataclass(frozen=True)
class Wrapped:
    """The model of `transformers` inside a user's module. Checkpoints record it under `KEY`, so
    that an export needs none of the user's code."""

    KEY = "wrapped_model"

    config: str  # Its config.json.
    names: dict[str, str]  # Its own, by those that its tensors have in the user's module.
    published: str | None  # Where its pretrained weights came from.


def find_wrapped(
    module: nn.Module, tensors: Iterable[str], origins: Mapping[str, str]
) -> Wrapped | None:
    """None unless `module` holds just one such model, or just its trunk, beside other things."""
    if "transformers" not in sys.modules:
        return None
    from transformers import PreTrainedModel

    outermost: dict[str, Any] = {}
    for path, each in module.named_modules():
        if isinstance(each, PreTrainedModel) and not f"{path}.".startswith(tuple(outermost)):
            outermost[path and f"{path}."] = each
    if len(outermost) != 1:
        return None
    ((prefix, model),) = outermost.items()
    own_prefix = f"{model.base_model_prefix}." if model.base_model is model else ""
    by_place = {n: own_prefix + n.removeprefix(prefix) for n in tensors if n.startswith(prefix)}
    return Wrapped(
        config=model.config.to_json_string(),
        names=by_place | dict(origins),
        published=next(iter(published_at(module)), None),
    )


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
            settings = _larger_vocabulary(config.model, base) | settings
    if unknown := _unread(settings.keys() - _OF_ANY_MODEL, base):  # It would ignore them.
        raise ConfigError(
            f"model.custom.args: {base.model_type} has no setting {unknown[0]}. "
            f"It has {', '.join(sorted(base.to_diff_dict()))}."
        )
    if settings.get("router_aux_loss_coef", getattr(base, "router_aux_loss_coef", 0)):
        settings = {"output_router_logits": True} | settings
    with _refusing(name or model_type):
        return type(base)(**_replaced(base, settings) if name else settings)


def _larger_vocabulary(ours: ModelConfig, base: Any) -> dict[str, int]:
    """The setting that a published config needs for our tokens. Our defaults ask for none."""
    has_room = ours.vocab_size <= getattr(base, "vocab_size", ours.vocab_size)
    if has_room or ours.vocab_size == ModelConfig.vocab_size:
        return {}
    is_padded = ours.embedding_size != ModelConfig.embedding_size
    return {"vocab_size": ours.embedding_rows if is_padded else ours.vocab_size}


def _unread(keys: set[str], base: Any) -> list[str]:
    """Those that neither the config declares, nor the model's code looks for by name."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    keys -= {*base.to_dict(), *base.attribute_map, *inspect.signature(type(base)).parameters}
    if hasattr(base, "rope_parameters"):  # It is folded into those.
        keys.discard("rope_theta")
    if keys and type(base) in MODEL_FOR_CAUSAL_LM_MAPPING:
        code = inspect.getsource(sys.modules[MODEL_FOR_CAUSAL_LM_MAPPING[type(base)].__module__])
        keys -= set(re.findall(r'attr\(\s*(?:self\.)?config,\s*"(\w+)"', code))
    return sorted(keys)


def _replaced(base: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """A published config's values with these, under the names that it keeps them by."""
    values = base.to_dict() | {base.attribute_map.get(k, k): v for k, v in settings.items()}
    if "rope_theta" in settings and (rope := values.get("rope_parameters")):  # That would win.
        for each in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
            each["rope_theta"] = settings["rope_theta"]
    return values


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
