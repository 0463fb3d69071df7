"""The hashes that a run's jobs have taken, which may be newer than its checkpoints."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec

from olmo_resume.storage.files import write_atomically

log = logging.getLogger(__name__)

NAME = "hashes.json"
_MOST_KEPT = 200_000  # The newest. Each job that reads fresh copies adds its own.


def read_ledger(folder: Path) -> dict[str, str]:
    """By copy. What is missing or damaged is only hashed again."""
    try:
        return msgspec.json.decode((folder / NAME).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError, UnicodeError):
        return {}


def write_ledger(folder: Path, hashes: Mapping[str, str]) -> None:
    try:
        folder.mkdir(exist_ok=True)
        write_atomically(folder / NAME, json.dumps(dict(list(hashes.items())[-_MOST_KEPT:])))
    except OSError as error:
        log.info("The data's hashes are kept only in checkpoints: %s", error)
