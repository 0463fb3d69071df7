"""Starts the ranks of a job on this machine, each a new process.

Ranks are forked from a server that has imported torch and touched no device, so that a job
starts in a fraction of the time that torchrun needs.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

PRELOADED = ["torch._dynamo", "torch._inductor.config", "omegaconf", "olmo_resume.trainer.main"]
_SECONDS_TO_FOLLOW_A_FAILURE = 10.0


def free_port() -> int:
    """A port that the system gives no other job for the next minute, while the ranks start.

    A connection to it is left in TIME_WAIT, which stops no server that asks for it by number.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return int(probe.getsockname()[1])


def _rank_main(
    work: Callable[..., int | None],
    arguments: Sequence[Any],
    environment: Mapping[str, str],
    folder: Path,
    log: Path,
) -> None:
    gc.freeze()  # A collection would copy every page of the server's objects.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(work(*arguments))


class LocalJob:
    """Runs `work(*arguments)` on each rank, in torchrun's environment. Output goes to `log`."""

    def __init__(
        self,
        ranks: int,
        work: Callable[..., int | None],
        *arguments: Any,
        log: Path,
        folder: Path | None = None,
        ranks_per_node: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        per_node, port = ranks_per_node or ranks, free_port()
        self.processes = []
        for rank in range(ranks):
            place = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "RANK": rank,
                "WORLD_SIZE": ranks,
                "GROUP_RANK": rank // per_node,
                "LOCAL_RANK": rank % per_node,
                "LOCAL_WORLD_SIZE": per_node,
            }
            variables = {**os.environ, **(environment or {})}
            variables.update({name: str(value) for name, value in place.items()})
            details = (work, arguments, variables, folder or Path.cwd(), log.absolute())
            self.processes.append(context.Process(target=_rank_main, args=details))
            self.processes[-1].start()

    @property
    def running(self) -> bool:
        return any(process.is_alive() for process in self.processes)

    def send(self, number: int = signal.SIGKILL, rank: int | None = None) -> None:
        """Signal one rank, or all."""
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive() and process.pid is not None:
                os.kill(process.pid, number)

    def wait(self, timeout_seconds: float = float("inf")) -> list[int]:
        """Return each rank's exit code. Ranks that outlive a failure or the time are killed."""
        deadline = time.monotonic() + timeout_seconds
        try:
            while self.running and time.monotonic() < deadline:
                wait([p.sentinel for p in self.processes if p.is_alive()] or [], 0.2)
                if any(process.exitcode for process in self.processes):
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)
        finally:
            self.send(signal.SIGKILL)
            for process in self.processes:
                process.join()
        return [process.exitcode or 0 for process in self.processes]
