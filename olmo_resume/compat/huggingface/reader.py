"""A Hugging Face folder, as weights to start from."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from olmo_resume.compat.huggingface import experts
from olmo_resume.compat.huggingface import mapping as hf_mapping
from olmo_resume.compat.huggingface.settings import from_hf_config
from olmo_resume.compat.huggingface.versions import layout_warnings
from olmo_resume.compat.olmo.state import Contents, assemble
from olmo_resume.compat.pieces import NO_CHECKSUMS, ForeignSource, PiecedTensor
from olmo_resume.compat.safetensors_file import read_safetensors
from olmo_resume.compat.stored import Span, Stored, damaged, inside, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.config import ModelConfig, config_from_dict
from olmo_resume.config.fields import settings_of
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.model.sizes import buffer_shapes
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.hub import WEIGHT_FILES
from olmo_resume.storage.threads import in_threads

FORMAT = "hf"
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_settings(location: str) -> tuple[str, dict[str, Any], ModelConfig]:
    """From a config.json: the family, the `model` settings that it states, and that model."""
    with reading(location):
        config = json.loads(Span.of_file(location).read())
        family = config.get("model_type")
        try:
            if family in ("hf_olmo", "olmo") and "d_model" in config:
                # OLMo's own wrapper for `transformers` keeps OLMo's settings and names.
                family = "hf_olmo"
                keys = (
                    key for key in settings_of(ModelConfig) if key != "custom"
                )  # It names code.
                stated = {key: config[key] for key in keys if key in config}
            else:
                family, stated = from_hf_config(config)
            return family, stated, model_of(stated)
        except ConfigError as error:
            reason = str(error).rstrip(".")
            raise CheckpointError(
                f"Cannot start from {redact(location)}: {reason}. Pass another model, or "
                "train this one through model.custom."
            ) from None


def model_of(stated: dict[str, Any]) -> ModelConfig:
    """Complete settings that may be partial, as those of a Hugging Face model are."""
    rows = stated.get("embedding_size")
    ids = {"eos_token_id": 0, "pad_token_id": stated.get("eos_token_id", 0)}
    unstated: dict[str, Any] = {"vocab_size": rows, **ids} if rows else {}
    unstated |= {"residual_dropout": 0.0, "embedding_dropout": 0.0}
    return config_from_dict({"model": unstated | stated}, "as a model here").model


def weight_files(index: str) -> list[str]:
    with reading(index):
        files = json.loads(Span.of_file(index).read())["weight_map"].values()
        return sorted({str(file) for file in files})


def _read_file(location: str) -> dict[str, Stored]:
    if (whole := Span.of_file(location)).size < 1024 and b"git-lfs" in whole.read():
        raise CheckpointError(
            f"{redact(location)} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
        )
    if location.partition("?")[0].endswith(".safetensors"):
        return read_safetensors(location)
    file = TorchFile.open(location)
    with reading(location):
        return {name: file.tensor(value) for name, value in file.content.items()}


def _read_weights(folder: str) -> dict[str, Stored]:
    for name in WEIGHT_FILES:
        if remote.exists(single := remote.join(folder, name)):
            return _read_file(single)
        if remote.exists(index := remote.join(folder, f"{name}.index.json")):
            files = in_threads(_read_file, [inside(folder, n) for n in weight_files(index)])
            tensors = {name: tensor for file in files for name, tensor in file.items()}
            if len(tensors) != sum(map(len, files)):
                raise damaged(index, "two of the files that it names hold the same tensor")
            return tensors
    raise damaged(folder, "it has a config.json, but no model.safetensors or index of weights")


@dataclass
class _TiedTable(PiecedTensor):
    """A table that the files hold twice. Whoever reads some rows compares them with the head's."""

    head: Stored = field(kw_only=True)

    def elements(self, start: int, stop: int) -> Tensor:
        found = super().elements(start, stop)
        head = PiecedTensor.whole(self.head)
        if head.shape != self.shape or not found.float().equal(head.elements(start, stop).float()):
            raise CheckpointError(
                f"Cannot use {redact(self.head.span.location)}: its config.json sets "
                f"tie_word_embeddings, but its {_HEAD} differs from its {_TABLE}. "
                "Set that to false, to keep both."
            )
        return found


def open_hf(location: str) -> ForeignSource:
    family, stated, model = read_settings(remote.join(location, "config.json"))
    stored = _read_weights(location)
    found = Contents(location)
    if any(tensor.span.crc32 is None for tensor in stored.values()):
        found.notes.append(NO_CHECKSUMS)
    if family == "hf_olmo":
        for name, tensor in stored.items():
            found.add("model", name, PiecedTensor.whole(tensor))
        return assemble(found, FORMAT, {"model": stated})
    config = json.loads(Span.of_file(remote.join(location, "config.json")).read())
    found.notes += layout_warnings(model, config)
    if "auto_map" in config:
        found.notes.append(
            f"It comes with code of its own, which is not run: it is trained as a plain {family}."
        )
    if layout := hf_mapping.FAMILIES[family].experts:
        stored = experts.one_by_one(stored, layout)
        found.notes += experts.notes(config, model, layout)
    for name, shape in buffer_shapes(model).items():  # No family's routers have a bias.
        found.add("model", name, PiecedTensor(shape, torch.float32, pieces=None))
    head = stored.pop(_HEAD, None) if model.weight_tying else None
    if head and _TABLE not in stored:  # A tied table may be saved under either name.
        stored[_TABLE], head = head, None
    for ours, parts in hf_mapping.tensor_parts(model, family).items():
        for name, shape in parts.items():
            if name not in stored or stored[name].shape != shape:
                raise damaged(location, f"it lacks the {name} of {shape} that config.json implies")
        whole = PiecedTensor.whole(*(stored.pop(name) for name in parts))
        if head and _TABLE in parts:
            whole = _TiedTable(whole.shape, whole.dtype, whole.pieces, head=head)
            whole.elements(0, whole.shape[1])  # Most that differ do so from the first row.
        found.add("model", ours, whole)
    # Some files keep rotary tables, which follow from the settings.
    if extra := [name for name in stored if not name.endswith(".inv_freq")]:
        raise damaged(location, f"it holds {extra[0]}, which its config.json does not explain")
    return assemble(found, FORMAT, {"model": stated})
