"""Models named on the Hugging Face Hub, fetched into its usual cache."""

import logging
import re
from pathlib import Path

from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.errors import CheckpointError, require
from olmo_resume.storage.hub import SCHEME, Snapshot

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_CHECKPOINT_NAME = re.compile(r"(step\d*|latest)(-\w+)?")


def is_hub_name(location: str) -> bool:
    """`owner/model` or `owner/model@revision`, unless it looks more like a mistyped path."""
    if location.startswith(SCHEME):
        return True
    match = _NAME.fullmatch(location)
    return bool(match and not Path(match[1]).exists() and not _CHECKPOINT_NAME.fullmatch(match[2]))


def fetch(location: str, *, weights: bool = True) -> str:
    """Download the config and the weights, and return their folder. They are of one commit."""
    feature = f"{location!a} is not a folder, and looking for it on the Hugging Face Hub"
    require(feature, "huggingface-hub", "huggingface_hub")
    try:
        snapshot = Snapshot.of(location, "config.json")
        config = snapshot.file("config.json")
    except FileNotFoundError as answer:
        raise CheckpointError(
            f"Cannot find {location!a}: there is no such folder, and the Hugging Face Hub "
            f"gives no such model ({answer}). Check the name and HF_TOKEN."
        ) from None
    hf_reader.read_settings(str(config))  # Refuse another architecture before fetching its weights.
    snapshot.optional("generation_config.json")
    if weights:
        log.info("Fetching %s from the Hugging Face Hub, unless it is in the cache", snapshot)
        snapshot.weights()
    return str(config.parent)
