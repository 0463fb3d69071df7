"""Opens a checkpoint that OLMo-core's trainer or its converters wrote."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from olmo_resume.checkpoint.source import Description
from olmo_resume.compat.dcp import DcpFolder
from olmo_resume.compat.layers import Parts, tensor_parts
from olmo_resume.compat.olmo_core import data, model, run
from olmo_resume.compat.olmo_core.configs import Findings, Json, Obstacle, Unsupported
from olmo_resume.compat.olmo_core.optimizer import SavedGroups
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor
from olmo_resume.compat.stored import Span, damaged, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.config import config_from_dict, config_to_dict
from olmo_resume.data.index import DataIndex
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.optim.olmo_core_schedule import import_olmo_core
from olmo_resume.runs.text import printable
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.threads import in_threads

FORMAT = "OLMo-core"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class CoreSource(ForeignSource):
    values: Json  # Only the settings that the checkpoint decides.
    findings: Findings
    is_converted: bool  # From another format, so it never had more than weights.
    data: data.CoreData | None
    may_lose_its_order = True

    def data_differences(self, index: DataIndex) -> list[str]:
        return self.data.differences(index) if self.data else []


def open_core(location: str) -> CoreSource:
    config_file = remote.join(location, "config.json")
    findings = Findings()
    with reading(config_file):
        config = dict(json.loads(Span.of_file(config_file).read()))
    import_olmo_core()
    with reading(config_file):
        shape, parts = _model(location, config, findings)
    folder = DcpFolder(remote.join(location, "model_and_optim"))
    tensors = _weights(location, folder, parts, shape["weight_tying"])
    state = _trainer_state(location, findings)
    with reading(config_file):
        found = run.translate(
            config,
            state,
            listed=_listed_paths(location),
            parts=parts,
            saved=SavedGroups(folder),
            model=shape,
            findings=findings,
        )
    values, saved = {"model": shape} | found.values, {}
    if identifier := data.tokenizer_of(config).get("identifier"):
        values["tokenizer"] = {"identifier": identifier}
    if values["data"].get("instance_filter") and _release(location) < [2, 4]:
        findings.notes.append(
            "Its release of OLMo-core left filtered instances out of the loss's denominator. "
            "They now count as targets with no loss, as they do there since 2.4."
        )
    if found.has_adam and (count := _count(folder, parts, findings)) is not None:
        tensors |= _moments(location, folder, parts)
        saved["optimizer"] = {"updates": count, "grad_norm_averages": {}}
        if "skip_step" in values["optimizer"]:
            # Releases from before the switch have the fault, and their configs do not say so.
            stated = config["train_module"]["optim"].get("step_increment_bugfix", count > 0)
            values["optimizer"]["step_increment_bugfix"] = stated

    whole = config_to_dict(_checked(location, values))
    if "tokenizer" not in values:
        del whole["tokenizer"]  # Or an export would take our default for the run's own.
    description = Description(found.progress if state else None, config=whole, parts=saved)
    unmet = [f"Its {o}. This run will {o.instead}." for o in findings.obstacles if o.instead]
    notes = [printable(note) for note in findings.notes + unmet] if state else []
    source = CoreSource(location, FORMAT, description, tensors, notes)
    source.values, source.findings, source.data = values, findings, found.data
    source.is_converted = not state and not config.keys() & {"trainer", "train_module"}
    source.obstacles = tuple(
        printable(str(each)) for each in findings.obstacles if not each.instead
    )
    return source


def _model(location: str, config: Json, findings: Findings) -> tuple[Json, Parts]:
    try:
        values, names = model.translate(config.get("model"), findings)
    except Unsupported as error:
        raise CheckpointError(
            printable(
                f"Cannot use {redact(location)}: its {Obstacle(*error.args)}, which the model here "
                "cannot compute. It covers OLMo-core's OLMo 2, OLMo 3, Llama and Qwen3. Go on in "
                "OLMo-core, or write this model as model.custom."
            )
        ) from None
    tokenizer = data.tokenizer_of(config)
    dataset = config.get("dataset")
    longest = (config.get("train_module") or {}).get("max_sequence_length", 2048)
    length = dataset.get("sequence_length") if isinstance(dataset, dict) else None
    values["max_sequence_length"] = length or longest
    rows: int = values["embedding_size"]
    values["vocab_size"] = min(tokenizer.get("vocab_size") or rows, rows)
    for key in ("eos_token_id", "pad_token_id"):
        values[key] = tokenizer.get(key, 0)
    if not tokenizer.get("identifier"):
        ids = "" if tokenizer else ", model.eos_token_id and model.pad_token_id"
        findings.notes.append(
            f"It names no tokenizer. For an export, set tokenizer.identifier{ids}."
        )
    return values, tensor_parts(_checked(location, {"model": values}).model, names)


def _checked(location: str, values: Json) -> Any:
    try:
        return config_from_dict(json.loads(json.dumps(values)), f"{redact(location)}/config.json")
    except ConfigError as error:
        raise CheckpointError(f"Cannot use the checkpoint's own config. {error}") from None


def _trainer_state(location: str, findings: Findings) -> Json:
    """Rank 0's, as in OLMo-core. The others differ from it only in their random generators."""
    file = remote.join(location, "train", "rank0.pt")
    if not remote.exists(file):
        findings.refuse("train/rank0.pt", "is missing, so the step and data position are unknown")
        return {}
    with reading(file):
        state = TorchFile.open(file).content
        if "data_loader" not in state:
            findings.refuse("train/rank0.pt", "is of an early release, with no data_loader state")
            return {}
        counts = state["global_step"], state["global_train_tokens_seen"], state["epoch"] - 1
        if not all(type(count) is int and count >= 0 for count in counts):
            raise damaged(file, "it does not hold OLMo-core's trainer state")
    return state


def _release(location: str) -> list[int]:
    """That of the OLMo-core which wrote it. A checkpoint that does not say is taken for today's."""
    with reading(file := remote.join(location, ".metadata.json")):
        about = json.loads(Span.of_file(file).read()) if remote.exists(file) else {}
        return [int(number) for number in re.findall(r"\d+", about.get("version") or "3")]


def _listed_paths(location: str) -> list[str] | None:
    with reading(file := remote.join(location, "data_paths.txt")):
        text = Span.of_file(file).read().decode("utf-8-sig") if remote.exists(file) else ""
    return [line for line in text.splitlines() if line] or None


def _weights(location: str, folder: DcpFolder, parts: Parts, tied: bool) -> dict[str, PiecedTensor]:
    known = {f"model.{name}" for names in parts.values() for name in names}
    known |= {"model.lm_head.w_out.weight"} if tied else set()
    for entry in folder.entries:
        if entry.startswith("model.") and entry not in known and not entry.endswith("_extra_state"):
            raise damaged(location, f"it holds {entry}, which its config.json does not describe")
    return {
        f"model/{ours}": _joined(location, folder, "model.{}", names)
        for ours, names in parts.items()
    }


def _moments(location: str, folder: DcpFolder, parts: Parts) -> dict[str, PiecedTensor]:
    return {
        f"{kind}/{ours}": _joined(location, folder, f"optim.state.{{}}.{kind}", names)
        for kind in _MOMENTS
        for ours, names in parts.items()
    }


def _joined(
    location: str, folder: DcpFolder, pattern: str, shapes: Mapping[str, tuple[int, ...]]
) -> PiecedTensor:
    """One of our tensors, from the rows of theirs."""
    pieces = []
    rows = 0
    start = 0
    for name, shape in shapes.items():
        entry = pattern.format(name)
        part = folder.tensor(entry) if entry in folder.entries else None
        if part is None or part.shape != shape:
            found = part.shape if part else "missing"
            raise damaged(location, f"its {entry} is {found}, where config.json gives {shape}")
        part.check_pieces(entry, location, replicated=True)
        pieces += [
            replace(p, start=p.start + start, stop=p.stop + start) for p in part.pieces or ()
        ]
        rows = rows + shape[0]
        start = pieces[-1].stop
        dtype = part.dtype
    return PiecedTensor((rows, *shape[1:]), dtype, pieces)


def _count(folder: DcpFolder, parts: Parts, findings: Findings) -> int | None:
    """Adam's own count, which is neither the step nor always one ahead of it."""
    entries = [f"optim.state.{name}.step" for names in parts.values() for name in names]
    if missing := [entry for entry in entries if entry not in folder.entries]:
        findings.refuse("optim.state", f"lacks {missing[0]}", "go on with fresh moments")
        return None
    first, *_ = counts = in_threads(folder.value, entries)
    for entry, count in zip(entries, counts, strict=True):
        if count != first or count < 0:
            fault = f"{entry} is {count:g}, against {first:g} in {folder.file_of(entries[0])}"
            raise damaged(folder.file_of(entry), f"{fault}, so they come from different saves")
    return int(first)
