"""Errors that are shown as one message, with no traceback.

A message names the cause, the file or setting, and the next step.
"""

import errno
import resource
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


def may_pass_by_itself(error: OSError) -> bool:
    kinds = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
    wrong_name = error.errno in (errno.ELOOP, errno.ENAMETOOLONG)
    return not (isinstance(error, kinds | PermissionError) or wrong_name)


def from_os_error(
    error: OSError, message: str, mistake: type[UserError] = UserError
) -> OlmoResumeError:
    """A wrong path or permission is the user's to change. Any other failure may pass."""
    return StorageError(message) if may_pass_by_itself(error) else mistake(message)


def machine_fault(error: BaseException) -> OlmoResumeError | None:
    """The message for an error that is no bug, wherever it is met. torch gives it only in words."""
    if "Too many open files" in str(error) and "in system" not in str(error):
        return too_few_files()
    faults = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EROFS, errno.ENFILE
    if isinstance(error, OSError) and error.errno in faults:
        place = f"{error.filename}: " if error.filename else ""
        return StorageError(f"{place}{error.strerror}. Check that disk and its free space.")
    return None


def too_few_files() -> UserError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return UserError(
        f"This job needs more open files than the hard limit of {limit:,} allows. Raise it "
        "(`ulimit -Hn`), as to 65,536."
    )


def require(feature: str, install: str, *modules: str) -> None:
    """Refuse a feature whose optional modules are missing. `install` is what pip calls them."""
    for module in modules:
        if not (find_spec(module.partition(".")[0]) and find_spec(module)):
            raise UserError(f"{feature} needs the package {module}. Run `pip install {install}`.")
