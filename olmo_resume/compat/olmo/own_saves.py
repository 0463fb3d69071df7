"""Finds the unsharded saves that this trainer wrote into a run folder. Imports no torch."""

import os
import re
from pathlib import Path

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.storage import remote

SIDECAR = "olmo_resume.json"  # Classic OLMo's own saves have none.


def unsharded_saves(folder: str | os.PathLike[str]) -> dict[int, Path]:
    """By rising step. Those in a bucket do not count: abandoned ones stay in place there."""
    local = remote.local_path(folder)
    paths = Path(local).glob("step*-unsharded") if local else ()
    named = ((re.fullmatch(r"step([0-9]+)-unsharded", path.name), path) for path in paths)
    return dict(sorted((int(m[1]), path) for m, path in named if m and (path / SIDECAR).exists()))


def newer_unsharded(folder: str) -> str | None:
    """The run folder's last unsharded save, if no sharded checkpoint there is as far on."""
    saves = unsharded_saves(folder)
    if saves and max(saves) > max(local_steps(folder), default=-1):
        return str(saves[max(saves)])
    return None
