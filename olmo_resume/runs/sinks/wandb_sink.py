"""Send a run's rows to Weights & Biases, with no way for W&B to stall or stop training.

The client lives in a process of its own (`wandb_worker`). In the trainer it would patch the
console and the exception hook, compete for the interpreter, and block in `init` and `finish`.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.runs import jsonl
from olmo_resume.runs.sinks.base import Sink
from olmo_resume.runs.sinks.wandb_worker import is_wanted
from olmo_resume.runs.text import scrub
from olmo_resume.storage.files import write_atomically
from olmo_resume.storage.links import unshare

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 32 << 20
CLOSE_SECONDS = 30.0
_OWN_ID = "wandb/id-suffix"


def give_own_id(folder: Path, suffix: str) -> None:
    """From now on, this folder's jobs log to another W&B run than its original's."""
    (folder / _OWN_ID).parent.mkdir(exist_ok=True)
    write_atomically(folder / _OWN_ID, f"-{suffix}")


def _id_of(folder: Path, run_id: str) -> str:
    with suppress(OSError):
        if re.fullmatch(rb"-\w+", suffix := Path(folder, _OWN_ID).read_bytes()):
            return run_id + suffix.decode()
    return run_id


class WandbSink(Sink):
    """Does nothing where W&B is not configured for this rank. No method blocks but `close`."""

    def __init__(self, config: TrainConfig, run_id: str, folder: Path, rank: int) -> None:
        self.cancel_requested = False
        self._worker: subprocess.Popen[bytes] | None = None
        settings = config.wandb
        if settings is None or (rank and settings.rank_zero_only):
            return
        if os.environ.get("WANDB_MODE") == "disabled":
            return
        self._log_interval = settings.log_interval
        self._check_interval = config.canceled_check_interval
        self._client_log = Path(folder, "wandb", f"client-rank{rank}.log")
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued_bytes = self._sent_bytes = 0  # One thread writes each, so neither is locked.
        self._left_out: dict[str, Any] | None = None
        self._warned = self._gave_up = False
        suffix = f"-rank{rank}" if rank else ""
        name = settings.name or config.run_name
        job = {
            "folder": str(Path(folder).absolute()),
            "log_interval": settings.log_interval,
            "id": f"{_id_of(folder, run_id)}{suffix}",
            "name": name and f"{name}{suffix}",
            "project": settings.project,
            "entity": settings.entity,
            "group": settings.group,
            "tags": settings.tags or [],
            "config": scrub(config_to_dict(config)),
        }
        self._send(job)
        try:
            self._start()
        except OSError as error:
            log.warning("Training goes on without W&B, whose client did not start: %s", error)

    def row(self, row: dict[str, Any]) -> None:
        if self._worker is None:
            return
        row = {**row, **getattr(row, "details", {})}
        if is_wanted(row, self._log_interval):
            self._left_out = None if self._offer({"row": row}) else row
        if row["step"] % self._check_interval == 0:
            self._offer({"check_tags": True})

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        """Only its name and step are sent, and why a run stopped or failed: never training data."""
        if self._worker is None:
            return
        if name == "evaluation":  # One made at a start, which comes with no row.
            self.row({"step": step, **fields})
        summary: dict[str, Any] = {f"events/{name}_step": step}
        if name == "stop":
            summary |= {f"status/{key}": fields.get(key) for key in ("state", "reason")}
        self._offer({"summary": scrub(summary)})
        if name in ("resume", "recovery", "audit", "stop"):
            self._offer({"count_failures": True})

    def close(self) -> None:
        """Give the client a bounded time to finish."""
        if (worker := self._worker) is None:
            return
        self._worker = None
        if self._left_out:
            self._send({"row": self._left_out})
        self._send({"finish": True})
        self._queue.put(None)
        try:
            worker.wait(CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            self._gave_up = True
            with suppress(OSError):
                os.killpg(worker.pid, signal.SIGKILL)
            log.warning(
                "W&B did not finish within %g s, and may lack the last rows. metrics.jsonl has "
                "them all, and a resume sends them.",
                CLOSE_SECONDS,
            )
        self._listener.join(2.0)

    def _start(self) -> None:
        self._client_log.parent.mkdir(parents=True, exist_ok=True)
        unshare(self._client_log)
        search_path = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
        with self._client_log.open("ab") as client_log:
            worker = self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "olmo_resume.runs.sinks.wandb_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=client_log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
                start_new_session=True,  # The signal that stops training must not lose its rows.
            )
        threading.Thread(target=self._feed, args=[worker.stdin], daemon=True).start()
        self._listener = threading.Thread(target=self._listen, args=[worker], daemon=True)
        self._listener.start()

    def _offer(self, message: dict[str, Any]) -> bool:
        if self._queued_bytes - self._sent_bytes < MAX_QUEUED_BYTES:
            self._send(message)
            return True
        if not self._warned:
            self._warned = True
            log.warning(
                "W&B is falling behind. It will get the rows that it misses from metrics.jsonl, "
                "without their per-parameter metrics."
            )
        return False

    def _send(self, message: dict[str, Any]) -> None:
        line = jsonl.encode(message)
        self._queued_bytes += len(line)
        self._queue.put(line)

    def _feed(self, pipe: IO[bytes]) -> None:
        while (line := self._queue.get()) is not None:
            with suppress(OSError):  # `_listen` reports a client that has gone.
                pipe.write(line)
                pipe.flush()
            self._sent_bytes += len(line)
        with suppress(OSError):
            pipe.close()

    def _listen(self, worker: "subprocess.Popen[bytes]") -> None:
        assert worker.stdout is not None
        with worker.stdout as replies:
            for line in replies:
                with suppress(ValueError):
                    level, text, cancel = json.loads(line)
                    log.log(level, "%s", text)
                    self.cancel_requested |= cancel
        if worker.wait() and not self._gave_up:
            log.warning(
                "The W&B client ended early: see %s. Training is not affected, and a resume "
                "sends the rows that W&B misses.",
                self._client_log,
            )
