"""Tells a launch script how the job stands. torchrun's exit code does not, and it may not know
where the run folder is. Imports no torch."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from olmo_resume.launch import attempt
from olmo_resume.storage.files import redact, write_atomically

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 5.0
_ECHO_AFTER = """
import os, select, sys
if select.select([int(sys.argv[1])], [], [], 600)[0]:
    os.write(2, os.fsencode(sys.argv[2]) + b"\\n")
"""


def is_restartable() -> bool:
    """Whether the launcher may start the ranks again. torchrun's count of restarts says less: each
    node keeps its own, and a change of nodes adds none."""
    return attempt.current() is not None or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def tell_launcher(state: str, step: int, reason: str | None, **fields: Any) -> None:
    attempt.report_status(state, step, reason, fields.get("exit_code"))
    path = os.environ.get("OLMO_RESUME_STATUS_FILE")
    if path and os.environ.get("LOCAL_RANK", "0") == "0":
        status = {"state": state, "step": step, "reason": reason and redact(reason)}
        with suppress(OSError):  # The script takes silence for a crash, which is the safe reading.
            write_atomically(Path(path), json.dumps(status | {"time": time.time()} | fields))


def note_checkpoint(step: int) -> None:
    """Leave word for the job's later attempts, at once: this one may end without warning."""
    folder = os.environ.get("OLMO_RESUME_JOB_FOLDER")
    if folder and step > 0 and os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError):  # The status tells the script too, and so does the next save.
            Path(folder, "saved").touch()


def _attempts_file(name: str) -> Path | None:
    """A node that was frozen may outlive a requeue, so each of Slurm's attempts has its own."""
    folder = os.environ.get("OLMO_RESUME_JOB_FOLDER")
    return Path(folder, f"{name}.{os.environ.get('SLURM_RESTART_COUNT', 0)}") if folder else None


def keep_showing_life() -> None:
    """srun waits for frozen nodes too, so the script goes by the node that the job needs."""

    def beat(path: Path) -> None:
        for count in itertools.count():
            with suppress(OSError):
                write_atomically(path, f"{count}\n", durable=False)
            time.sleep(_SECONDS_BETWEEN_SIGNS_OF_LIFE)

    if path := _attempts_file("alive"):
        threading.Thread(target=beat, args=[path], name="alive", daemon=True).start()


def note_end(exit_code: int) -> None:
    if path := _attempts_file("ended"):
        with suppress(OSError):  # The script also notices that the signs of life have ceased.
            write_atomically(path, f"{exit_code}\n")


def say_after_torchrun(text: str) -> None:
    """Once its ranks have ended, a signalled torchrun prints a traceback that reads like a crash.
    Leave a process behind to have the last word."""
    environment = os.environ
    own_launcher = "OLMO_RESUME_JOB_FOLDER" in environment  # `node.py` prints no traceback.
    first = "TORCHELASTIC_RUN_ID" in environment and environment.get("RANK") == "0"
    if first and not own_launcher and not is_restartable():  # Or the job may go on.
        with suppress(OSError, AttributeError):  # It takes Linux 5.3.
            torchrun = os.pidfd_open(os.getppid())
            command = [sys.executable, "-I", "-S", "-c", _ECHO_AFTER, str(torchrun), text]
            subprocess.Popen(command, pass_fds=[torchrun], start_new_session=True)
            os.close(torchrun)
