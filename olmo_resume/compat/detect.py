"""Tell a checkpoint's format from its content. OLMo needs the format's name in its config."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat import average
from olmo_resume.compat.huggingface import hub
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.olmo import core_sharded as olmo_core
from olmo_resume.compat.olmo import dcp, local, torch_legacy, unsharded
from olmo_resume.compat.olmo_core.reader import open_core
from olmo_resume.compat.pieces import ForeignSource
from olmo_resume.compat.stored import damaged, reading
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url
from olmo_resume.storage.retry import RefusedError

Opener = Callable[[str], ForeignSource]


def _lacks_index(location: str) -> ForeignSource:
    raise damaged(location, "it is sharded, but its metadata file is missing (it may be hidden)")


def _open_torch_new_or_core(location: str) -> ForeignSource:
    """OLMo-core's converters write the same folder as OLMo, with another config beside it."""
    classic, core = (remote.exists(remote.join(location, name)) for name in _CONFIGS)
    return open_core(location) if core and not classic else dcp.open_torch_new(location)


_CONFIGS = ("config.yaml", "config.json")
# The first file that exists decides. Files are asked for by name, as HTTP cannot list a folder.
_MARKERS: dict[str, Opener] = {
    average.INDEX: average.open_average,
    ".metadata.json": open_core,
    "model_and_optim/.metadata": _open_torch_new_or_core,
    ".metadata": dcp.open_olmo_core_dcp,
    "model/metadata.json": olmo_core.open_olmo_core,
    "metadata.yaml": local.open_local,
    "rank0.pt": torch_legacy.open_torch_legacy,
    "model.pt": unsharded.open_unsharded,
    "train.pt": unsharded.open_unsharded,
    "other.pt": unsharded.open_unsharded,
    "config.json": hf_reader.open_hf,
    "model.safetensors": unsharded.open_unsharded,
    # What is left of a checkpoint that lacks its main file. These lead to an error that names it.
    "optim.pt": unsharded.open_unsharded,
    "rank1.pt": torch_legacy.open_torch_legacy,
    "model/rank0.pt": local.open_local,
    "model/rank_0.safetensors": olmo_core.open_olmo_core,
    "model_and_optim/__0_0.distcp": dcp.open_torch_new,
    "train/rank0.pt": _lacks_index,
}
_STEP = re.compile(r"step([0-9]+)(-unsharded)?")


def _opener(location: str) -> Opener | None:
    with reading(location):
        for marker, opener in _MARKERS.items():
            if remote.exists(remote.join(location, marker)):
                return opener
    return None


def latest_foreign(folder: str | os.PathLike[str]) -> str | None:
    return next((location for _, location in foreign_checkpoints(folder)), None)


def foreign_checkpoints(folder: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The steps and places of OLMo's checkpoints in a run folder: newest, and sharded, first."""
    folder = remote.local_path(folder) or str(folder)
    listable = os.path.isdir(folder) or (is_url(folder) and not folder.lower().startswith("http"))
    if not listable:
        return
    with reading(folder):
        try:
            names = remote.list_names(folder)
        except FileNotFoundError:
            return
    steps = [(int(m[1]), not m[2], m[0]) for name in names if (m := _STEP.fullmatch(name))]
    for step, _, name in sorted(steps, reverse=True):
        location = remote.join(folder, name)
        # A local save gets its name when it is whole; an upload is whole once it has its config.
        if is_url(folder) and not any(remote.exists(remote.join(location, n)) for n in _CONFIGS):
            continue
        if _opener(location):
            yield step, location


def open_foreign(location: str | os.PathLike[str]) -> Source | None:
    """Open a checkpoint or run folder of OLMo or OLMo-core, or a Hugging Face model."""
    location = str(location)
    if hub.is_hub_name(location):
        source = hf_reader.open_hf(hub.fetch(location))
        source.location = location
        return source
    location = remote.local_path(location) or location
    if not is_url(location) and not os.path.isdir(location):
        return None
    above, _, name = location.rstrip("/").rpartition("/")
    if name == "model_and_optim" and _opener(above):  # OLMo-core's own tools take this folder.
        location = above
    opener = _opener(location)
    # A run folder may have a config.json for reasons of its own.
    with suppress(RefusedError):  # A public bucket need not allow listing.
        if opener in (None, hf_reader.open_hf) and (latest := latest_foreign(location)):
            location, opener = latest, _opener(latest)
    if opener is None:
        if is_url(location):  # Raises if every file was refused, rather than missing.
            remote.exists(remote.join(location, "config.yaml"), listable=True)
        return None
    with reading(location):
        return opener(location)
