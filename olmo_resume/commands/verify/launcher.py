"""Starts and kills the trainer for `verify`, on this machine or across nodes.

Across nodes, torchrun starts one verifier on each. The first decides on the jobs, and the
others follow its orders through torchrun's store. So no job needs the scheduler, whose commands
a container lacks.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from olmo_resume.commands.verify.faults import AGENT_PID
from olmo_resume.distributed.world import SHARE_GPUS
from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.launch.endpoint import Endpoint
from olmo_resume.launch.left_out import NAME_VARIABLE
from olmo_resume.launch.local import LocalJob, free_port

Work = Callable[[Sequence[str]], int]

_POLL_SECONDS = 0.05
_SECONDS_TO_FOLLOW_A_FAILURE = 15.0
# These speak of the job that runs `verify`, and would mislead the trainer.
_NOT_INHERITED = (
    "TORCHELASTIC_",
    "SLURM_JOB_END_TIME",
    "OLMO_RESUME_STATUS_FILE",
    "OLMO_RESUME_JOB_FOLDER",
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Job:
    """One start of the trainer."""

    argv: list[str]
    log: str  # Each node adds its number.
    nodes: int
    ranks_per_node: int
    agents_per_node: int = 0  # Under `launch`, they share out its ranks. One is to be killed.


def _forget_own_job() -> None:
    for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
        del os.environ[name]


def _agent_main(job: Job, node: int, address: str, port: int) -> int:
    """Run `olmo-resume launch` on this process's share of the machine."""
    from olmo_resume.commands.main import main

    _forget_own_job()
    number, nodes = int(os.environ["LOCAL_RANK"]), job.nodes * job.agents_per_node
    ranks, gpus = job.ranks_per_node // job.agents_per_node, torch.cuda.device_count()
    if job.ranks_per_node > gpus > 0:
        os.environ[SHARE_GPUS] = "1"
    elif gpus and job.agents_per_node > 1:
        name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else _VISIBLE
        visible = os.environ[name].split(",") if name in os.environ else [*map(str, range(gpus))]
        os.environ[name] = os.environ[_VISIBLE] = ",".join(visible[number * ranks :][:ranks])
    os.environ[NAME_VARIABLE] = f"node{node * job.agents_per_node + number}"
    os.environ[AGENT_PID] = str(os.getpid())
    options = [f"--nnodes={nodes - 1}:{nodes}", f"--nproc-per-node={ranks}", "--last-call=600"]
    options += [f"--rdzv-endpoint={Endpoint(address, port)}", "--max-restarts=1"]
    return main(["launch", *options, *job.argv])


def _rank_main(work: Work, job: Job, node: int, address: str, port: int) -> int:
    _forget_own_job()
    os.environ.update(
        RANK=str(node * job.ranks_per_node + int(os.environ["LOCAL_RANK"])),
        WORLD_SIZE=str(job.nodes * job.ranks_per_node),
        GROUP_RANK=str(node),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )
    if job.ranks_per_node > torch.cuda.device_count() > 0:
        os.environ[SHARE_GPUS] = "1"
    return work(job.argv)


class Launcher:
    """Starts each job on every node that `verify` runs on, which may be this one alone."""

    def __init__(self, work: Work) -> None:
        self._work, self._jobs = work, 0
        self.node = 0
        self.nodes = 1
        self._address = "127.0.0.1"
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

    def run(self, job: Job, kill_when: Callable[[], bool] = lambda: False) -> list[int]:
        """On the first node: run the job, and return each rank's exit code."""
        port = free_port()
        self._store.set(f"{self._jobs}/order", json.dumps({"job": asdict(job), "port": port}))
        self._take_part(job, port, kill_when)
        keys = [f"{self._jobs}/codes/{node}" for node in range(self.nodes)]
        self._jobs += 1
        self._wait_for(keys)
        codes = [json.loads(self._store.get(key)) for key in keys]
        if lost := [found for found in codes if isinstance(found, str)]:
            raise UserError(
                f"{lost[0]} cannot see {Path(job.log).parent}. "
                "Give --scratch a folder that all nodes share."
            )
        return [code for found in codes for code in found]

    def follow(self) -> None:
        """On the other nodes: run jobs until the first node closes."""
        try:
            while True:
                self._wait_for([f"{self._jobs}/order"])
                if not (order := json.loads(self._store.get(f"{self._jobs}/order"))):
                    return
                self._take_part(Job(**order["job"]), order["port"], lambda: False)
                self._jobs += 1
        except RuntimeError as error:
            raise OlmoResumeError(f"The first node has ended; see its output. ({error})") from None

    def close(self) -> None:
        self._store.set(f"{self._jobs}/kill", "1")
        self._store.set(f"{self._jobs}/order", "null")
        self._store.set(f"{self._jobs + 1}/order", "null")  # If a job was under way.

    def _wait_for(self, keys: list[str]) -> None:
        while not self._store.check(keys):  # Polled, since a blocking wait is deaf to Ctrl-C.
            time.sleep(_POLL_SECONDS)

    def _take_part(self, job: Job, port: int, kill_when: Callable[[], bool]) -> None:
        codes: list[int] | str = []
        if not Path(job.log).parent.is_dir():
            codes = socket.gethostname()
            self._store.set(f"{self._jobs}/kill", "1")
        elif self.node < job.nodes:
            place, log = (job, self.node, self._address, port), Path(f"{job.log}.{self.node}")
            if job.agents_per_node:
                ranks = LocalJob(job.agents_per_node, _agent_main, *place, log=log)
            else:
                ranks = LocalJob(job.ranks_per_node, _rank_main, self._work, *place, log=log)
            try:
                self._supervise(ranks, kill_when, survives_a_kill=bool(job.agents_per_node))
            finally:
                codes = ranks.wait(0)
        self._store.set(f"{self._jobs}/codes/{self.node}", json.dumps(codes))

    def _supervise(
        self, ranks: LocalJob, kill_when: Callable[[], bool], *, survives_a_kill: bool
    ) -> None:
        """Return when the ranks have ended, or are to be killed."""
        kill = f"{self._jobs}/kill"
        failed = f"{self._jobs}/failed"
        deadline = float("inf")
        harmless = (None, 0, -signal.SIGKILL if survives_a_kill else 0)
        while True:
            running = ranks.running
            if any(process.exitcode not in harmless for process in ranks.processes):
                self._store.set(failed, "1")
            if self._store.check([failed]):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)
            if kill_when():
                self._store.set(kill, "1")
            if not running or self._store.check([kill]) or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
