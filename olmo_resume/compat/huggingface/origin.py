"""The Hugging Face model that a run began from: a config to train it, and what an export keeps."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface import hub
from olmo_resume.compat.huggingface.reader import FORMAT, model_of, read_settings
from olmo_resume.compat.huggingface.settings import Json, token_ids
from olmo_resume.compat.stored import Span, reading
from olmo_resume.config import ModelConfig
from olmo_resume.config.changes import compare
from olmo_resume.config.dump import plain
from olmo_resume.data.tokenizer import on_disk, open_tokenizer
from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.model.sizes import parameter_count
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

_FIRST_LENGTH = 2048  # Many models state a longest sequence that few could train on.
_MOST_IN_FP32 = 10**9  # Parameters. Larger models train on GPUs.


def starting_config(source: Source, location: str) -> tuple[Json, list[str]]:
    """Settings that go on training the model at `location`, and notes on them."""
    stated = source.description.config["model"]
    model = model_of(stated)
    notes = list(source.notes)
    length = min(model.max_sequence_length, _FIRST_LENGTH)
    model = replace(model, max_sequence_length=length, flash_attention=not model.alibi)
    tokens = model.vocab_size
    try:
        tokenizer = open_tokenizer(location)
        tokens = tokenizer.vocab_size
        rows = range(model.embedding_rows)  # A tokenizer's settings may name further tokens.
        if tokenizer.eos_id is not None and tokenizer.eos_id in rows:
            model = replace(model, eos_token_id=tokenizer.eos_id)  # As `prepare` ends a document.
        if "pad_token_id" not in stated:
            pad_id = tokenizer.pad_id
            pad_id = pad_id if pad_id and pad_id in rows else model.eos_token_id
            model = replace(model, pad_token_id=pad_id)
    except UserError as error:
        notes.append(f"{error} Check data.memmap_dtype and model.eos_token_id.")
    notes.append(
        "The model's settings are its own. The rest, and model.max_sequence_length, are only a "
        "place to start: check the rate, the batch, the length and the precision."
    )
    values = {
        "model": plain(model),
        "tokenizer": {"identifier": location},
        "precision": "fp32" if parameter_count(model) < _MOST_IN_FP32 else "amp_bf16",
        "global_train_batch_size": 8,
        "device_train_microbatch_size": 1,
        "max_duration": "1ep",
        "max_grad_norm": 1.0,
        "loss_denominator": "targets",
        "fused_loss": True,
        "optimizer": {"name": "adamw", "learning_rate": 2e-5, "weight_decay": 0.1, "eps": 1e-8},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": 10},
        "fsdp": {"precision": "mixed"},
        "data": {"memmap_dtype": "uint16" if tokens <= 1 << 16 else "uint32", "paths": None},
    }
    return values, notes


@dataclass(frozen=True)
class Origin:
    folder: str
    family: str
    config: Json
    generation: Json

    @classmethod
    def read(cls, folder: str, family: str) -> "Origin":
        config = _json(folder, "config.json")
        generation = _json(folder, "generation_config.json")
        return cls(folder, family, config, generation)

    def special_ids(self, ours: Json) -> Json:
        """Its own. A pad id that it lacked would freeze that embedding in `transformers`."""
        own = {key: value for key, value in self.config.items() if key.endswith("_token_id")}
        return {key: value for key, value in ours.items() if key != "pad_token_id"} | own

    def generation_config(self, ours: Json, *, trained: bool) -> Json:
        """Its own settings and every stop id, and also ours if documents have ended with that."""
        settings = self.special_ids(ours) | self.generation
        own = token_ids(settings.get("eos_token_id"))
        stops = own + token_ids(self.config.get("eos_token_id"))
        stops += token_ids(ours["eos_token_id"]) if trained or not stops else []
        if set(stops) != set(own):
            settings["eos_token_id"] = list(dict.fromkeys(stops))
        return settings

    def dtype_that_holds(self, tensors: Iterable[Tensor]) -> str | None:
        """The published dtype, if going back to it loses nothing, as before any training."""
        name = self.config.get("dtype") or self.config.get("torch_dtype")
        if name not in ("bfloat16", "float16"):
            return None
        dtype = getattr(torch, name)
        return name if all(x.to(dtype).to(x.dtype).equal(x) for x in tensors) else None

    def as_published(self, model: ModelConfig) -> ModelConfig:
        """Training on short sequences does not shorten what the model can read."""
        longest = self.config.get("max_position_embeddings") or 0
        return replace(model, max_sequence_length=max(model.max_sequence_length, longest))


def _start_and_tokenizer(source: Source) -> tuple[str | None, str | None]:
    """Where the run's weights and its tokenizer came from. `import` names one place for both."""
    if source.format == FORMAT:
        return source.location, source.location
    config = source.description.config
    return config.get("load_path"), config.get("tokenizer", {}).get("identifier")


def lacks_tokenizer_json(source: Source) -> bool:
    """Whether it was imported from a folder whose tokenizer, if any, is in an older form."""
    start, named = _start_and_tokenizer(source)
    if not start or start != named or (source.description.data or {}).get("tokenizer"):
        return False
    return Path(start, "config.json").is_file() and not on_disk(start)


def find_origin(
    source: Source, model: ModelConfig, beside: Path | None, *, force: bool = False
) -> Origin | None:
    """The first folder that holds this model, less any new tokens. `beside` is the tokenizer's."""
    start, named = _start_and_tokenizer(source)
    recorded = source.description.environment.get("published_model")
    if not (start or recorded) and source.description.progress:
        return None  # Trained from scratch, whichever model its tokenizer came with.
    # No other is worth going to the network for.
    imported = recorded or (start if start == named else None)
    local = (str(x) for x in (start, named, beside) if x and Path(x).is_dir())
    is_gone = bool(imported)
    for place in dict.fromkeys(filter(None, (imported, *local))):
        with suppress(OlmoResumeError):  # A tokenizer may have come with any model, or with none.
            folder = hub.fetch(place, weights=False) if hub.is_hub_name(place) else place
            family, stated, _ = read_settings(remote.join(folder, "config.json"))
            is_gone = is_gone and place != imported
            if family == "hf_olmo":
                return None
            changes = compare({"model": stated}, {"model": plain(model)})
            if all(each.kind != "structural" or each.widens_vocabulary for each in changes):
                return Origin.read(folder, family)
    if imported and is_gone:
        problem = (
            f"The run began from {redact(imported)}, which cannot be read now, so the export "
            "would lack that model's generation settings, stop ids and BOS."
        )
        if not force:
            raise UserError(
                f"{problem} Name a copy of its folder with --tokenizer, or pass --force to go "
                "without them."
            )
        log.warning("%s", problem)
    return None


def _json(folder: str, name: str) -> Json:
    with reading(location := remote.join(folder, name)):
        return dict(json.loads(Span.of_file(location).read())) if remote.exists(location) else {}
