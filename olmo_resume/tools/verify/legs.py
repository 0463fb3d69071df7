"""Starts and kills the trainer for `verify`, on this machine or across nodes.

Across nodes, torchrun starts one verifier on each. The first decides on the legs, and the
others follow its orders through torchrun's store. So no leg needs the scheduler, whose commands
a container lacks.
"""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from olmo_resume.data.loader import Loader
from olmo_resume.distributed.world import SHARE_GPUS
from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.launch.local import LocalJob, free_port
from olmo_resume.progress import Progress
from olmo_resume.tracking.runlog import RunLog

Work = Callable[[Sequence[str]], int]

_POLL_SECONDS = 0.05
_SECONDS_TO_FOLLOW_A_FAILURE = 15.0
# These speak of the job that runs `verify`, and would mislead the trainer.
_NOT_INHERITED = ("TORCHELASTIC_", "SLURM_JOB_END_TIME", "OLMO_RESUME_STATUS_FILE")


@dataclass(frozen=True)
class Leg:
    """One start of the trainer."""

    argv: list[str]
    log: str  # Each node adds its number.
    nodes: int
    ranks_per_node: int
    terminate_at: int | None = None  # Rank 0 gets SIGTERM as it begins this step.
    hold_at: int | None = None  # Rank 0 logs this step, and then waits to be killed.


def _interrupt_as_ordered(leg: Leg) -> None:
    """Act at the step itself: from outside, a quick model would be far past it."""
    load, append = Loader.load, RunLog.append

    def signal_then_load(self: Loader, progress: Progress, skip: Any) -> Any:
        if progress.step + 1 == leg.terminate_at:
            signal.raise_signal(signal.SIGTERM)
        return load(self, progress, skip)

    def append_then_hold(self: RunLog, row: dict[str, Any], indices: Any) -> None:
        append(self, row, indices)
        if row["step"] == leg.hold_at:
            threading.Event().wait()

    Loader.load = signal_then_load  # type: ignore[method-assign,assignment]
    RunLog.append = append_then_hold  # type: ignore[method-assign,assignment]


def _rank_main(work: Work, leg: Leg, node: int, address: str, port: int) -> int:
    for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
        del os.environ[name]
    os.environ.update(
        RANK=str(node * leg.ranks_per_node + int(os.environ["LOCAL_RANK"])),
        WORLD_SIZE=str(leg.nodes * leg.ranks_per_node),
        GROUP_RANK=str(node),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )
    if leg.ranks_per_node > torch.cuda.device_count() > 0:
        os.environ[SHARE_GPUS] = "1"
    if os.environ["RANK"] == "0":
        _interrupt_as_ordered(leg)
    return work(leg.argv)


class Crew:
    """The verifiers of all nodes. Alone, it is a crew of one."""

    def __init__(self, work: Work) -> None:
        self._work, self._legs = work, 0
        self.node, self.nodes, self._address = 0, 1, "127.0.0.1"
        self._store: dist.Store = dist.HashStore()
        if "TORCHELASTIC_RUN_ID" in os.environ:
            if os.environ["LOCAL_WORLD_SIZE"] != "1":
                raise UserError(
                    "verify starts each node's ranks itself. Give torchrun --nproc-per-node=1, "
                    "and verify --nproc."
                )
            store, self.node, self.nodes = next(dist.rendezvous("env://"))
            self._store = dist.PrefixStore("verify", store)
            self._address = os.environ["MASTER_ADDR"]

    def run(self, leg: Leg, kill_when: Callable[[], bool] = lambda: False) -> list[int]:
        """On the first node: run the leg, and return each rank's exit code."""
        port = free_port()
        self._store.set(f"{self._legs}/order", json.dumps({"leg": asdict(leg), "port": port}))
        self._take_part(leg, port, kill_when)
        keys = [f"{self._legs}/codes/{node}" for node in range(self.nodes)]
        self._legs += 1
        self._wait_for(keys)
        codes = [json.loads(self._store.get(key)) for key in keys]
        if lost := [found for found in codes if isinstance(found, str)]:
            raise UserError(
                f"{lost[0]} cannot see {Path(leg.log).parent}. "
                "Give --scratch a folder that all nodes share."
            )
        return [code for found in codes for code in found]

    def follow(self) -> None:
        """On the other nodes: run legs until dismissed."""
        try:
            while True:
                self._wait_for([f"{self._legs}/order"])
                if not (order := json.loads(self._store.get(f"{self._legs}/order"))):
                    return
                self._take_part(Leg(**order["leg"]), order["port"], lambda: False)
                self._legs += 1
        except RuntimeError as error:
            raise OlmoResumeError(f"The first node has ended; see its output. ({error})") from None

    def dismiss(self) -> None:
        self._store.set(f"{self._legs}/kill", "1")
        self._store.set(f"{self._legs}/order", "null")
        self._store.set(f"{self._legs + 1}/order", "null")  # If a leg was under way.

    def _wait_for(self, keys: list[str]) -> None:
        while not self._store.check(keys):  # Polled, since a blocking wait is deaf to Ctrl-C.
            time.sleep(_POLL_SECONDS)

    def _take_part(self, leg: Leg, port: int, kill_when: Callable[[], bool]) -> None:
        codes: list[int] | str = []
        if not Path(leg.log).parent.is_dir():
            codes = socket.gethostname()
            self._store.set(f"{self._legs}/kill", "1")
        elif self.node < leg.nodes:
            place = (self._work, leg, self.node, self._address, port)
            log = Path(f"{leg.log}.{self.node}")
            job = LocalJob(leg.ranks_per_node, _rank_main, *place, log=log)
            try:
                self._supervise(job, kill_when)
            finally:
                codes = job.wait(0)
        self._store.set(f"{self._legs}/codes/{self.node}", json.dumps(codes))

    def _supervise(self, job: LocalJob, kill_when: Callable[[], bool]) -> None:
        """Return when the ranks have ended, or are to be killed."""
        kill, failed, deadline = f"{self._legs}/kill", f"{self._legs}/failed", float("inf")
        while True:
            running = job.running
            if any(process.exitcode for process in job.processes):
                self._store.set(failed, "1")
            if self._store.check([failed]):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)
            if kill_when():
                self._store.set(kill, "1")
            if not running or self._store.check([kill]) or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
