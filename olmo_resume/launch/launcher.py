"""Tells a launch script how the job stands. torchrun's exit code does not, and it may not know
where the run folder is. Imports no torch."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from olmo_resume.storage.files import redact, write_atomically


def is_restartable() -> bool:
    """Whether torchrun may start this job again. Its count of restarts says less: each node keeps
    its own, and a change of nodes adds none."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def tell_launcher(state: str, step: int, reason: str | None, **fields: Any) -> None:
    path = os.environ.get("OLMO_RESUME_STATUS_FILE")
    if path and os.environ.get("LOCAL_RANK", "0") == "0":
        status = {"state": state, "step": step, "reason": reason and redact(reason)}
        with suppress(OSError):  # The script takes silence for a crash, which is the safe reading.
            write_atomically(Path(path), json.dumps(status | {"time": time.time()} | fields))
