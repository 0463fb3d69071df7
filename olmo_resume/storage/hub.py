"""Files of the Hugging Face Hub, fetched into its usual cache. Callers `require` the package."""

import time
from pathlib import Path

from olmo_resume.errors import StorageError
from olmo_resume.storage.retry import TransientError, may_pass, with_retries

_SECONDS_WITHOUT_NETWORK = 5  # Not for longer: the name may be a mistyped path.


def hub_names(name: str, revision: str | None = None) -> list[str]:
    """The paths of a model's files."""
    import huggingface_hub as hub

    try:
        files = hub.HfApi().model_info(name, revision=revision, timeout=10).siblings
    except Exception as error:  # The client's errors have no common base.
        raise StorageError(f"Cannot list hf://{name} ({type(error).__name__}).") from None
    return [file.rfilename for file in files or ()]


def hub_file(name: str, file: str, revision: str | None = None) -> Path:
    """The cache stands in for a hub that cannot be reached.

    FileNotFoundError, whose text is the hub's answer, means that asking again will not help.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    url, began = f"hf://{name}/{file}", time.monotonic()

    def ask() -> str | None:
        try:  # One request with no retries, so that a wrong name fails quickly.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=10)
            return None
        except HFValidationError:
            raise FileNotFoundError("not a valid name") from None
        except Exception as error:  # The client's errors have no common base.
            status = getattr(getattr(error, "response", None), "status_code", None)
            answer = f"HTTP {status}" if status else type(error).__name__
            lasting = not may_pass(status) if status else isinstance(error, OfflineModeIsEnabled)
        if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
            return cached
        if lasting or cached is not None:  # The cache also knows what a model lacks.
            raise FileNotFoundError(answer)
        if not status and time.monotonic() - began > _SECONDS_WITHOUT_NETWORK:
            raise StorageError(
                f"{name} is not on this machine, and the Hugging Face Hub cannot be reached "
                f"({answer}). If it is a path, check its spelling; if not, check the network."
            )
        raise TransientError(answer)

    if cached := with_retries("read", url, ask):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise StorageError(
            f"Cannot download {url} ({type(error).__name__}). Start again, or download it with "
            "`hf download` and pass the folder."
        ) from error
