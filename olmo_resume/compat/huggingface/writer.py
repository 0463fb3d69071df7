"""A folder that `transformers` loads as one of the architectures in `mapping.py`."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.huggingface import mapping as hf_mapping
from olmo_resume.compat.huggingface.experts import moved_biases
from olmo_resume.compat.huggingface.origin import Origin, find_origin
from olmo_resume.compat.huggingface.reader import FORMAT
from olmo_resume.compat.huggingface.settings import to_hf_config
from olmo_resume.compat.huggingface.versions import rope_warnings
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.compat.safetensors_file import write_safetensors
from olmo_resume.compat.stored import damaged
from olmo_resume.compat.tokenizer_files import copy_older_tokenizer, write_tokenizer
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.config import ModelConfig
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import UserError
from olmo_resume.model.sizes import buffer_shapes
from olmo_resume.storage.drafts import new_folder

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 5_000_000_000

WriteTensors = Callable[[Path, dict[str, LazyTensor]], None]


def write_weights(folder: Path, tensors: dict[str, LazyTensor]) -> None:
    files: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.size_bytes > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][name] = tensor
        room -= tensor.size_bytes
    if len(files) == 1:
        return write_safetensors(folder / "model.safetensors", tensors)
    places: dict[str, str] = {}
    for number, content in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_safetensors(folder / file, content)
        places |= dict.fromkeys(content, file)
    total = sum(tensor.size_bytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": places}
    _write_json(folder / "model.safetensors.index.json", index)


def write_hf(
    source: Source,
    model: ModelConfig,
    tokenizer: Tokenizer | None,
    out: Path,
    dtype: str | None = None,
    *,
    force: bool = False,
    write_tensors: WriteTensors = write_weights,
) -> None:
    """With `force`, the published model that the run began from may be gone, and routers may lose
    their bias."""
    origin = find_origin(source, model, tokenizer.folder if tokenizer else None, force=force)
    family = hf_mapping.family_of(model, origin.family if origin else None)
    if origin and not (dtype or _has_trained(source) or source.format == FORMAT):
        dtype = origin.dtype_that_holds(source.read(f"model/{n}") for n in weight_names(source))
    tensors = _tensors(source, model, family, dtype)
    _refuse_to_lose_biases(source, model, family, force=force)
    model = origin.as_published(model) if origin else model
    config = to_hf_config(model, family, next(iter(tensors.values())).dtype)
    for warning in rope_warnings(model, config):
        log.warning("%s", warning)
    if model.residual_dropout or model.embedding_dropout:
        log.info("transformers has no residual or embedding dropout. That alters no inference.")
    with new_folder(out) as draft:
        ids = write_for_text(draft, source, model, tokenizer, origin)
        if tokenizer:
            _warn_of_qwen(tokenizer, family)
        write_tensors(draft, tensors)
        _write_json(draft / "config.json", config | ids)


def _refuse_to_lose_biases(source: Source, model: ModelConfig, family: str, *, force: bool) -> None:
    if not (moved := moved_biases(source, model)):
        return
    problem = (
        f"model.moe.bias_rate has moved the bias of {len(moved)} router(s), and "
        f"{hf_mapping.FAMILIES[family].architecture} has no such bias, so it would choose other "
        "experts and give other logits."
    )
    if not force:
        raise UserError(
            f"{problem} Export with --format safetensors, which keeps it, or pass --force to go "
            "without it."
        )
    log.warning("%s", problem)


def _has_trained(source: Source) -> bool:
    progress = source.description.progress
    return source.format != FORMAT and (progress is None or progress.step > 0)


def write_for_text(
    folder: Path,
    source: Source,
    model: ModelConfig,
    tokenizer: Tokenizer | None,
    origin: Origin | None,
) -> dict[str, Any]:
    """Write the tokenizer and generation_config.json, and return the ids for config.json.

    With no tokenizer, the files of the published model's are copied as they are.
    """
    ids: dict[str, Any] = {"eos_token_id": model.eos_token_id}
    if tokenizer:
        recorded = KnownTokenizer.recorded_in(source.description.data_index)
        ids = write_tokenizer(
            folder,
            tokenizer,
            model,
            as_prepared=source.format != FORMAT and origin is None,
            document_ends=recorded.eos_ids if recorded else (),
        )
        if origin and _has_trained(source) and (added := tokenizer.backend.encode("").tokens):
            log.warning(
                "The tokenizer still adds %s to each text, as the published model expects, "
                "although `prepare` does not.",
                " and ".join(added),
            )
    elif not (origin and copy_older_tokenizer(Path(origin.folder), folder)):
        log.warning("The model came with no tokenizer. To add one, pass --tokenizer.")
    generation = origin.generation_config(ids, trained=_has_trained(source)) if origin else ids
    _write_json(folder / "generation_config.json", generation)
    return origin.special_ids(ids) if origin else ids


def _warn_of_qwen(tokenizer: Tokenizer, family: str) -> None:
    if family == "qwen2" and "Qwen2" not in str(tokenizer.settings.get("tokenizer_class")):
        log.warning(
            "AutoTokenizer of transformers 5 splits text as Qwen does for any qwen2 model. If this "
            "tokenizer is not Qwen's, load it with PreTrainedTokenizerFast.from_pretrained."
        )


def _tensors(
    source: Source, model: ModelConfig, family: str, dtype: str | None
) -> dict[str, LazyTensor]:
    parts, tensors = hf_mapping.tensor_parts(model, family), {}
    if odd := sorted({*parts, *buffer_shapes(model)} ^ set(weight_names(source))):
        raise damaged(source.location, f"its tensors and its config disagree about {odd[0]}")
    for ours, theirs in parts.items():
        row = 0
        for name, shape in theirs.items():
            rows = range(row, row := row + shape[0])
            tensors[name] = lazy_tensor(source, f"model/{ours}", dtype, rows)
        if source.specs[f"model/{ours}"].shape != (row, *shape[1:]):
            raise damaged(source.location, f"the shape of {ours} is not what its config implies")
    return tensors


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
