"""The names of nodes, and those that a run no longer trains on. Imports no torch.

Each node that is left out has a file in the run's `left-out/`, so it stays out of later jobs until
the user removes that file.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch import attempt
from olmo_resume.storage.files import write_atomically

FOLDER = "left-out"
NAME_VARIABLE = "OLMO_RESUME_NODE"


class NodeLeftOut(OlmoResumeError):
    """Ends the ranks after `leave_out`. All raise it alike. Under `launch`, the job goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = attempt.GOES_ON if attempt.current() else 1


def node_name() -> str:
    """This process's node. `launch` gives each of several on a host a name of its own."""
    return os.environ.get(NAME_VARIABLE) or socket.gethostname()


def record_of(run_folder: str | Path, name: str) -> Path:
    return Path(run_folder, FOLDER, quote(name, safe="@#:,") + ".txt")


def leave_out(run_folder: str | Path, name: str, reason: str) -> None:
    """`launch` acts on it when the ranks next end, and at every later start."""
    path = record_of(run_folder, name)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, reason + "\n")


def left_out(run_folder: str | Path) -> dict[str, str]:
    """Each node's name, with the reason."""
    found = {}
    for path in Path(run_folder, FOLDER).glob("[!.]*"):
        reason = ""
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            reason = file.readline(1000).strip()
        found[unquote(path.name.removesuffix(".txt"))] = reason or "no reason is recorded"
    return found
