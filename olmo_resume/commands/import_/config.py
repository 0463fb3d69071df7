"""Write the config that goes on from another trainer's checkpoint."""

import os
import re
import tempfile
import textwrap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface import hub, origin
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.olmo_core import importing as from_core
from olmo_resume.compat.olmo_core.files import Finder
from olmo_resume.compat.olmo_core.reader import CoreSource
from olmo_resume.config import ModelConfig, TrainConfig, load_config
from olmo_resume.config.dump import escape, plain
from olmo_resume.config.reading.origins import Origins, SizeLimit
from olmo_resume.config.reading.overrides import apply_overrides
from olmo_resume.config.reading.yaml_reader import to_yaml
from olmo_resume.config.sections import RopeScalingConfig
from olmo_resume.config.validate import obstacles
from olmo_resume.errors import CheckpointError, ConfigError, UserError
from olmo_resume.runs.text import printable
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url, redact, write_atomically
from olmo_resume.storage.hub import at_its_commit, one_commit_each

Settings = dict[str, Any]
_ALWAYS_SHOWN = (
    "d_model",
    "n_heads",
    "n_layers",
    "max_sequence_length",
    "weight_tying",
    "name",
    "factor",
    "original_length",  # Of `rope_scaling`.
)
_USUAL_SCALING = plain(RopeScalingConfig())


class Written(NamedTuple):
    notes: list[str]  # What its user should know.
    fewest_ranks: int


@one_commit_each()
def write_config(
    checkpoint: str,
    output: Path,
    overrides: Sequence[str] = (),
    *,
    weights_only: bool = False,
    ignored: Collection[str] = (),
    moves: Mapping[str, str] = {},
    skip_missing: bool = False,
) -> Written:
    """Write the new file `output`, and beside it any table of instances that it needs."""
    if os.path.lexists(output):
        raise UserError(f"{output} already exists, and is not overwritten. Name a new file.")
    location, source = _open(checkpoint)
    if isinstance(source, CoreSource):
        values, notes = from_core.starting_config(source, weights_only, ignored)
    elif ignored or moves or skip_missing:
        flag = "--ignore" if ignored else "--moved" if moves else "--skip-missing"
        raise UserError(f"{flag} is for the settings of an OLMo-core checkpoint. Leave it out.")
    else:
        location = at_its_commit(location)
        values, notes = origin.starting_config(source, redact(location))
    if redact(location) != location:
        notes.append("The URL's credentials are left out. Pass the whole of it as --load_path.")
    values = _with_overrides({"load_path": redact(location)} | values, output, overrides)

    table = None
    if isinstance(source, CoreSource):
        finder = Finder(source.location, moves, skips_missing=skip_missing)
        found = from_core.find_data(source, _load(values, output).config, finder)
        values["data"] = _files_last(values["data"] | escape(found.settings))
        notes, table = notes + found.notes, found.table
    if table:
        table_path = table.path_beside(output.absolute())
        values["data"] = _files_last(values["data"] | {"instance_table": escape(str(table_path))})
        notes.append(f"Keep {table_path.name}: it says which tokens each instance holds.")
    config, remarks = _load(values, output)

    output.parent.mkdir(parents=True, exist_ok=True)
    if table:
        table.write(table_path)
    text = printable(" ".join(notes))  # Its paths and flags must stay whole, to be copied.
    comments = textwrap.wrap(text, 98, break_long_words=False, break_on_hyphens=False)
    write_atomically(output, "".join(f"# {line}\n" for line in comments) + _as_yaml(values))
    return Written(notes + remarks, config.fewest_ranks)


def _open(checkpoint: str) -> tuple[str, Source]:
    location = remote.local_path(checkpoint) or checkpoint
    if hub.is_hub_name(checkpoint):
        location = checkpoint
    elif not is_url(location):
        location = os.path.abspath(location)
    source = open_foreign(location)
    if source is None or not (isinstance(source, CoreSource) or source.format == hf_reader.FORMAT):
        raise CheckpointError(f"Cannot import {redact(checkpoint)}: {_why_not(location, source)}.")
    return location, source


def _with_overrides(values: Settings, output: Path, overrides: Sequence[str]) -> Settings:
    """As the file will have them."""
    head = {"run_name": output.stem, "load_path": values["load_path"]}
    values = escape(head | values | {"model": _without_defaults(values["model"])})
    data = values.pop("data")  # Last, since it may list many files.
    values |= {"save_folder": "runs/${run_name}", "try_load_latest_save": True, "data": data}
    source = "the imported config"
    return apply_overrides(SizeLimit().copy(values, source), Origins(source), overrides)


def _files_last(data: Settings) -> Settings:
    return dict(sorted(data.items(), key=lambda item: item[0].endswith("paths")))


def _why_not(location: str, source: Source | None) -> str:
    if source or layout.find(location).entries:
        return (
            "a checkpoint of this trainer or of classic OLMo needs no import. Train with its own "
            "config, and pass it as --load_path"
        )
    if os.path.isfile(location):
        return "it is a file. Name the model's folder"
    if not is_url(location) and not os.path.exists(location):
        return "there is no such folder. For a model on the Hugging Face Hub, write OWNER/MODEL"
    if remote.exists(remote.join(location, "adapter_config.json")):
        return "it is an adapter. Merge it into its base model, save that, and import it"
    return "it has no config.json. Name the folder that holds that file"


def _without_defaults(model: dict[str, Any]) -> dict[str, Any]:
    usual = plain(ModelConfig())
    usual |= {"n_kv_heads": model["n_heads"], "head_dim": model["d_model"] / model["n_heads"]}
    usual["bias_for_layer_norm"] = model["include_bias"]
    if scaling := model.get("rope_scaling"):
        shown = (k for k in scaling if k in _ALWAYS_SHOWN or scaling[k] != _USUAL_SCALING[k])
        model = model | {"rope_scaling": {key: scaling[key] for key in shown}}
    return {
        key: value
        for key, value in model.items()
        if key in _ALWAYS_SHOWN or value not in (usual[key], getattr(ModelConfig, key))
    }


def _as_yaml(values: dict[str, Any]) -> str:
    """With each list of numbers on one line, and a blank line around each section."""

    def inline(match: re.Match[str]) -> str:
        return f": [{', '.join(line.split()[1] for line in match[1].splitlines())}]\n"

    text = ""
    for key, value in values.items():
        gap = "\n" * isinstance(value, dict)
        text += gap + re.sub(r":\n((?: *- -?[0-9.]+\n)++)(?! *- )", inline, to_yaml({key: value}))
        text += gap
    return text.replace("\n\n\n", "\n\n").rstrip() + "\n"


class _Loaded(NamedTuple):
    config: TrainConfig
    remarks: list[str]  # What must still be set.


def _load(values: Settings, output: Path) -> _Loaded:
    """As training will."""
    with tempfile.TemporaryDirectory() as scratch:
        write_atomically(draft := Path(scratch, output.name), _as_yaml(values), durable=False)
        unmatched: list[str] = []
        try:
            config = load_config(draft, unmatched_globs=unmatched)
        except ConfigError as error:
            reason = re.sub(rf"{re.escape(str(draft))}(, line \d+)?( and |: )?", "", str(error))
            raise ConfigError(f"{output} is not written: {reason}") from None
    return _Loaded(config, unmatched or list(obstacles(config)))
