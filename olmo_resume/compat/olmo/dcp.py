"""Torch's distributed checkpoints: OLMo's `torch_new`, and `olmo_core` from ai2-olmo-core 1."""

from collections.abc import Iterator
from typing import Any

from olmo_resume.compat.dcp import DcpFolder
from olmo_resume.compat.olmo.config import GROUP_SETTINGS
from olmo_resume.compat.olmo.state import MOMENTS, SCALARS, Contents, described_by_config
from olmo_resume.compat.pieces import ForeignSource
from olmo_resume.compat.stored import reading
from olmo_resume.storage import remote
from olmo_resume.storage.threads import in_threads


def open_torch_new(location: str) -> ForeignSource:
    return _open(location, remote.join(location, "model_and_optim"), "torch_new")


def open_olmo_core_dcp(location: str) -> ForeignSource:
    return _open(location, location, "olmo_core")


def _open(location: str, folder: str, format: str) -> ForeignSource:
    found = Contents(location)
    found.read_rank_counters()
    saved, scalars = DcpFolder(folder), {}
    with reading(saved.index):
        for entry in saved.entries:
            found.has_optimizer |= entry.startswith("optim.")
            name, _, key = entry.removeprefix("optim.state.").rpartition(".")
            if entry.startswith("model."):
                found.add("model", entry.removeprefix("model."), saved.tensor(entry))
            elif entry.startswith("optim.state.") and key in MOMENTS:
                found.add(key, name, saved.tensor(entry))
            elif entry.startswith("optim.state.") and key in SCALARS:
                scalars[entry] = key, name
            elif entry.startswith("optim.state."):
                found.left_out.add(key)
        for entry, value in zip(scalars, in_threads(saved.value, scalars), strict=True):
            found.add_scalar(*scalars[entry], value, saved.file_of(entry))
    found.groups = _groups(saved)
    found.notes.append(
        "Its .distcp files carry no step of their own, so one from another save of the same "
        "model cannot always be detected."
    )
    return described_by_config(found, format)


def _groups(saved: DcpFolder) -> Iterator[dict[str, Any]]:
    """They lie under numbers, or once under each parameter's name."""
    for entry in saved.entries:
        if entry.startswith("optim.param_groups.") and entry.endswith(".lr"):
            names = {key: entry.removesuffix("lr") + key for key in GROUP_SETTINGS}
            yield {key: saved.value(name) for key, name in names.items() if name in saved.entries}
