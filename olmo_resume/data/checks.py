"""Where indexed data does not suit the config, or other data.

Each function raises for what cannot be meant, and yields warnings of the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.arrays import WINDOW_VALUES, WINDOWS
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.packing.report import counts_of, losses_in_words
from olmo_resume.errors import DataError

_TOKENS_THAT_HOLD_AN_EOS = 1 << 22  # In any corpus of documents.


def against_settings(
    index: DataIndex, data: DataConfig, model: ModelConfig, key: str
) -> Iterator[str]:
    """`key` is the place of `data` in the config."""
    yield from _of_documents(index, data, model.eos_token_id, key)
    yield from _of_masks(index.files, key)
    if index.packed:
        yield from losses_in_words(counts_of(index), index.sequence_length, key)
    recorded = index.tokenizer
    unchecked = any(not (file["whole"] or "prepared" in file) for file in index.files)
    if recorded and unchecked and model.vocab_size < recorded["vocab_size"]:
        yield (
            f"model.vocab_size is {model.vocab_size}, but {_origin(recorded)}, which has "
            f"{recorded['vocab_size']} tokens. The run ends at the first id beyond it."
        )


def _origin(recorded: Mapping[str, Any]) -> str:
    return f"{recorded['file']} was prepared with {recorded['identifier']}"


def _of_documents(index: DataIndex, data: DataConfig, eos_id: int, key: str) -> Iterator[str]:
    recorded = index.tokenizer
    # Where a table is made from side files, the EOS decides nothing.
    files = [file for file in index.files if not ("side_files" in file and "packs" in file)]
    needs_eos = (index.packed or data.generate_doc_lengths) and bool(files or index.custom)
    setting = f"{key}.{'packing' if index.packed else 'generate_doc_lengths'}"
    remedy = f"Set it to the id that ends every document, or turn {setting} off."
    # The token that ends a chat's turns need not be the EOS of the model that is to learn it.
    if recorded and recorded["eos_ids"] != [eos_id] and not (index.holds_chats and not needs_eos):
        ids = " or ".join(map(str, recorded["eos_ids"]))
        problem = f"model.eos_token_id is {eos_id}, but documents end with {ids}"
        if needs_eos and not index.holds_chats:
            raise DataError(f"{problem}: {_origin(recorded)}. {remedy}")
        yield f"{problem}: {_origin(recorded)}."
    has_eos = any(file["has_eos"] for file in files) if files else index.has_eos is not False
    if not needs_eos or has_eos or (recorded and not index.holds_chats):
        return
    effect = "finds no documents" if index.packed else "masks nothing"
    problem = f"never holds model.eos_token_id ({eos_id}), so {setting} {effect}"
    read_whole = bool(files) and all(file["whole"] for file in files)
    read = sum(file["count"] if file["whole"] else WINDOWS * WINDOW_VALUES for file in files)
    is_sure = read_whole or read >= _TOKENS_THAT_HOLD_AN_EOS
    what = "The data" if read_whole else "What was read of the data"
    if is_sure and key == "data":  # A held-out text may be a part of one document.
        raise DataError(f"{what} {problem}. {remedy}")
    yield f"{what} {problem}. {remedy}"


def _of_masks(files: Sequence[IndexedFile], key: str) -> Iterator[str]:
    if uneven := [file for file in files if file.get("mask", file)["count"] != file["count"]]:
        file, mask = uneven[0], uneven[0]["mask"]
        raise DataError(
            f"{len(uneven):,} label mask(s) are out of step with their tokens: {mask['path']} has "
            f"{mask['count']:,} entries, and {file['path']} {file['count']:,}. Write one entry a "
            f"token, and check the order of {key}.label_mask_paths."
        )
    if unused := [file["mask"] for file in files if not file["has_targets"]]:
        if len(unused) == len(files) and all(mask["whole"] for mask in unused):
            raise DataError(
                f"{key}.label_mask_paths marks no token as a target: {unused[0]['path']} and any "
                "other mask hold only zeros. Write 1 for the tokens that count."
            )
        yield f"No target was found in {len(unused):,} label mask(s), such as {unused[0]['path']}."


def against_training(held_out: DataIndex, training: DataIndex, label: str) -> Iterator[str]:
    trained = {(file["count"], file["sample"]): file for file in training.files}
    pairs = [(f, trained.get((f["count"], f["sample"]))) for f in held_out.files]
    if shared := [(file["path"], twin["path"]) for file, twin in pairs if twin]:
        path, twin = shared[0]
        yield (
            f"{len(shared):,} file(s) of the evaluator {label} are also in the training data, such "
            f"as {path}{'' if twin == path else f' (there {twin})'}. Its score will be too good: "
            "take them out of one of the two."
        )
