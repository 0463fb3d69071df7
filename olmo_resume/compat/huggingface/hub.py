"""Models named on the Hugging Face Hub, fetched into its usual cache."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.errors import CheckpointError, require
from olmo_resume.storage.hub import hub_file

log = logging.getLogger(__name__)

SCHEME = "hf://"
_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_CHECKPOINT_NAME = re.compile(r"(step\d*|latest)(-\w+)?")


def is_hub_name(location: str) -> bool:
    """`owner/model` or `owner/model@revision`, unless it looks more like a mistyped path."""
    if location.startswith(SCHEME):
        return True
    match = _NAME.fullmatch(location)
    return bool(match and not Path(match[1]).exists() and not _CHECKPOINT_NAME.fullmatch(match[2]))


def fetch(location: str, *, weights: bool = True) -> str:
    """Download the config and the weights, and return their folder. Ranks share the cache."""
    feature = f"{location!a} is not a folder, and looking for it on the Hugging Face Hub"
    require(feature, "huggingface-hub", "huggingface_hub")
    name, _, revision = location.removeprefix(SCHEME).partition("@")

    def download(file: str) -> str:
        return str(hub_file(name, file, revision or None))

    try:
        config = download("config.json")
    except FileNotFoundError as answer:
        raise CheckpointError(
            f"Cannot find {location!a}: there is no such folder, and the Hugging Face Hub "
            f"gives no such model ({answer}). Check the name and HF_TOKEN."
        ) from None
    hf_reader.read_settings(config)  # Refuse another architecture before fetching its weights.
    with suppress(FileNotFoundError):
        download("generation_config.json")
    if not weights:
        return str(Path(config).parent)
    log.info("Fetching %s from the Hugging Face Hub, unless it is in the cache", location)
    for file in (stem + end for stem in hf_reader.WEIGHT_FILES for end in ("", ".index.json")):
        with suppress(FileNotFoundError):  # The reader names what is missing.
            path = download(file)
            for part in hf_reader.weight_files(path) if file.endswith(".json") else ():
                download(part)
            break
    return str(Path(config).parent)
