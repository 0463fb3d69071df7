"""Where surveyed data does not suit the config, other data or a checkpoint.

Each function raises for what cannot be meant, and yields warnings of the rest.
"""

from collections.abc import Iterator

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.identity import Survey
from olmo_resume.errors import DataError


def against_settings(
    survey: Survey, data: DataConfig, model: ModelConfig, key: str
) -> Iterator[str]:
    """`key` is the place of `data` in the config."""
    files, eos_id = survey.get("files", []), model.eos_token_id
    read_whole = all(file["whole"] for file in files)
    has_eos = any(file["has_eos"] for file in files) if files else survey.get("has_eos", True)
    if data.generate_doc_lengths and not has_eos:
        what = "The data" if files and read_whole else "The part of the data that was sampled"
        yield (
            f"{what} never holds model.eos_token_id ({eos_id}), so {key}.generate_doc_lengths "
            "masks nothing. Set it to the id that ends a document there."
        )
    if unused := [file["mask"] for file in files if not file["has_targets"]]:
        if len(unused) == len(files) and all(mask["whole"] for mask in unused):
            raise DataError(
                f"{key}.label_mask_paths marks no token as a target: {unused[0]['path']} and any "
                "other mask hold only zeros. Write 1 for the tokens that count."
            )
        yield f"No target was found in {len(unused):,} label mask(s), such as {unused[0]['path']}."
    if uneven := [file for file in files if file.get("mask", file)["count"] != file["count"]]:
        file, mask = uneven[0], uneven[0]["mask"]
        yield (
            f"{len(uneven):,} label mask(s) may be out of step with their tokens: {mask['path']} "
            f"has {mask['count']:,} entries, and {file['path']} {file['count']:,}."
        )
    if recorded := survey.get("tokenizer"):
        origin = f"{recorded['file']} was prepared with {recorded['identifier']}"
        if recorded["eos_ids"] != [eos_id]:
            ids = " or ".join(map(str, recorded["eos_ids"]))
            yield f"model.eos_token_id is {eos_id}, but documents end with {ids}: {origin}."
        if model.vocab_size < recorded["vocab_size"]:
            yield (
                f"model.vocab_size is {model.vocab_size}, but {origin}, which has "
                f"{recorded['vocab_size']} tokens. The run ends at the first id beyond it."
            )


def against_training(held_out: Survey, training: Survey, label: str) -> Iterator[str]:
    trained = {(file["count"], file["sample"]): file for file in training.get("files", [])}
    pairs = [(f, trained.get((f["count"], f["sample"]))) for f in held_out.get("files", [])]
    if shared := [(file["path"], twin["path"]) for file, twin in pairs if twin]:
        path, twin = shared[0]
        yield (
            f"{len(shared):,} file(s) of the evaluator {label} are also in the training data, such "
            f"as {path}{'' if twin == path else f' (there {twin})'}. Its score will be too good: "
            "take them out of one of the two."
        )


def against_checkpoint(survey: Survey, saved: Survey, location: str) -> Iterator[str]:
    before = {file["path"]: file for file in saved.get("files", [])}
    changed = [
        new["path"]
        for file in survey.get("files", [])
        if (twin := before.get(file["path"]))
        for old, new in ((twin, file), (twin.get("mask"), file.get("mask")))
        if old and new and _may_be_edited(old, new)
    ]
    if changed:
        yield (
            f"{len(changed):,} data file(s), such as {changed[0]}, WERE MODIFIED OR COPIED SINCE "
            f"{location} was saved. They are too large to check whole, and their samples are as "
            "they were. If they were edited, this is not the same run."
        )


def _may_be_edited(old: dict, new: dict) -> bool:
    if (old["whole"] and new["whole"]) or old["sample"] != new["sample"]:
        return False  # The hashes settle it.
    then, now = old.get("stamp", {}), new["stamp"]
    return any(
        then.get(key, now[key]) != now[key] for key in now.keys() & {"modified_ns", "version"}
    )
