"""Errors that are shown as one message, with no traceback.

A message names the cause, the file or setting, and the next step.
"""

import errno
from importlib.util import find_spec


class OlmoResumeError(Exception):
    """The base of every expected failure."""

    exit_code = 1


class UserError(OlmoResumeError):
    """A mistake that starting again will not cure."""

    exit_code = 2


class ConfigError(UserError):
    """A setting that is unknown, invalid or in conflict with the checkpoint."""


class DataError(UserError):
    """Input data that cannot be trained on."""


class CheckpointError(UserError):
    """A checkpoint that cannot be used."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint whose bytes are not the ones that were saved."""


class StorageError(OlmoResumeError):
    """A read or write that failed, and may succeed later."""


class TrainingError(OlmoResumeError):
    """A run that must not go on, and would fail in the same way if started again."""

    exit_code = 3


# A full disk, a stale handle or a failing device is not among these.
_MISTAKES = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EACCES, errno.EPERM}
_MISTAKES |= {errno.ELOOP, errno.ENAMETOOLONG}


def from_os_error(
    error: OSError, message: str, mistake: type[UserError] = UserError
) -> OlmoResumeError:
    """A wrong path or permission is the user's to change. Any other failure may pass."""
    return mistake(message) if error.errno in _MISTAKES else StorageError(message)


def require(feature: str, install: str, *modules: str) -> None:
    """Refuse a feature whose optional modules are missing. `install` is what pip calls them."""
    for module in modules:
        if not (find_spec(module.partition(".")[0]) and find_spec(module)):
            raise UserError(f"{feature} needs the package {module}. Run `pip install {install}`.")
