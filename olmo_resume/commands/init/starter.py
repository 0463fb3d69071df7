"""A first config and real text to train it on, from what every Python installation holds."""

import json
import logging
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from olmo_resume.commands.prepare import prepare
from olmo_resume.storage.files import write_atomically

log = logging.getLogger(__name__)

CONFIG_NAME = "tiny.yaml"
DATA_FOLDER = Path("data/tiny")  # Where the config looks, from the working directory.
_SOURCE_BYTES = 500_000  # About as much code as there is prose in the topics.


def write_starter(folder: Path) -> Path:
    """Write the config and its data, keeping whichever is there. Train from within `folder`."""
    write_sample_data(folder)
    config = folder / CONFIG_NAME
    if config.exists() or config.is_symlink():
        log.info("Kept %s, which was already there.", config)
    else:
        template = resources.files("olmo_resume.commands.init") / "starter.yaml"
        write_atomically(config, template.read_bytes())
    return config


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
