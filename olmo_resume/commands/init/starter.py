"""What `init` writes: shipped files, and real text from what every Python installation holds."""

import json
import logging
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from olmo_resume.commands.prepare import prepare
from olmo_resume.config.reading.extends import read_files
from olmo_resume.shipped import CONFIGS, SLURM
from olmo_resume.storage.files import write_atomically

log = logging.getLogger(__name__)

SLURM_FOLDER = Path("scripts/slurm")  # As in a checkout, so that the manual's commands fit both.
DATA_FOLDER = Path("data/tiny")  # Where the config looks, from the working directory.
_SOURCE_BYTES = 500_000  # About as much code as there is prose in the topics.


def write_config(folder: Path, name: str) -> Path:
    """Write a shipped config, and those that it extends."""
    for file in read_files(CONFIGS / f"{name}.yaml"):
        _copy(file.path, folder / file.path.relative_to(CONFIGS))
    return folder / f"{name}.yaml"


def write_slurm(folder: Path) -> Path:
    for script in sorted(SLURM.glob("*.sbatch")):
        _copy(script, folder / SLURM_FOLDER / script.name)
    return folder / SLURM_FOLDER


def _copy(shipped: Path, target: Path) -> None:
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, shipped.read_bytes())
    elif not target.is_file() or target.read_bytes() != shipped.read_bytes():
        log.warning("Kept %s, which differs from the shipped %s.", target, shipped.resolve())


def write_sample_data(folder: Path) -> Path:
    """Tokenize the documentation topics and some of the standard library, one token a byte."""
    output = folder / DATA_FOLDER
    if any(output.glob("*.npy")):
        log.info("Kept the token files that were already in %s.", output)
        return output
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "python.jsonl")
        text.write_text("".join(json.dumps({"text": each}) + "\n" for each in _documents()))
        prepare([text], "bytes", output)
    return output


def _documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    left = _SOURCE_BYTES
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = module.read_bytes()
        yield source.decode(errors="replace")
        if (left := left - len(source)) <= 0:
            break
