"""Models named on the Hugging Face Hub, fetched into its usual cache."""

import logging
import re
from pathlib import Path

from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.errors import CheckpointError, OlmoResumeError, StorageError, require

log = logging.getLogger(__name__)

SCHEME = "hf://"
_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_CHECKPOINT_NAME = re.compile(r"(step\d*|latest)(-\w+)?")
_TIMEOUT_SECONDS = 10


def is_hub_name(location: str) -> bool:
    """`owner/model` or `owner/model@revision`, unless it looks more like a mistyped path."""
    if location.startswith(SCHEME):
        return True
    match = _NAME.fullmatch(location)
    return bool(match and not Path(match[1]).exists() and not _CHECKPOINT_NAME.fullmatch(match[2]))


def fetch(location: str) -> str:
    """Download the config and the weights, and return their folder. Ranks share the cache."""
    feature = f"{location!a} is not a folder, and looking for it on the Hugging Face Hub"
    require(feature, "huggingface-hub", "huggingface_hub")
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = location.removeprefix(SCHEME).partition("@")
    offline = False

    def download(file: str) -> str:
        return hub.hf_hub_download(name, file, revision=revision or None, local_files_only=offline)

    try:
        # One request with no retries, so that a wrong name or a closed network fails quickly.
        url = hub.hf_hub_url(name, "config.json", revision=revision or None)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The client's errors have no common base.
        offline = True
        try:
            download("config.json")
        except Exception:
            status = getattr(getattr(error, "response", None), "status_code", None)
            answer = f"HTTP {status}" if status else type(error).__name__
            raise CheckpointError(
                f"Cannot find {location!a}: there is no such folder, and the Hugging Face Hub "
                f"gives no such model ({answer}). Check the name, the network and HF_TOKEN."
            ) from None
    try:
        config = download("config.json")
        hf_reader.read_settings(config)  # Refuse another architecture before fetching its weights.
        log.info("Fetching %s from the Hugging Face Hub, unless it is in the cache", location)
        for file in (stem + end for stem in hf_reader.WEIGHT_FILES for end in ("", ".index.json")):
            try:
                path = download(file)
            except EntryNotFoundError:
                continue
            for part in hf_reader.weight_files(path) if file.endswith(".json") else ():
                download(part)
            break
        return str(Path(config).parent)
    except OlmoResumeError:
        raise
    except Exception as error:
        raise StorageError(
            f"Cannot download {location!a} ({type(error).__name__}). Start again to go on from "
            "where it stopped, or download it with `hf download` and pass the folder."
        ) from error
