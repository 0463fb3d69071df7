"""What a failure costs under `olmo-resume launch`, beside `torchrun --max-restarts`.

    python -m benchmarks.recovery failures    # One killed rank, and one killed node, for each.
    python -m benchmarks.recovery minute      # The share of a minute with one failure that trains.
    python -m benchmarks.recovery overhead    # Tokens/s with snapshots and audits, and without.
    python -m benchmarks.recovery calculate   # A 7B model on 64 and 512 GPUs. It runs nothing.

Both launchers run the same trainer, on two ranks. torchrun has the disk for its state, with a save
at each step where `launch` has a snapshot at each, and a rendezvous that is tuned for speed.
"""

import argparse
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import yaml

from olmo_resume import Callback
from olmo_resume.launch.local import free_port
from olmo_resume.trainer.recovery import steps_between_snapshots

PATIENCE_SECONDS = 600
SETTINGS = {
    "model": {
        "d_model": 128,
        "n_heads": 4,
        "n_layers": 2,
        "max_sequence_length": 128,
        "rope": True,
        "vocab_size": 512,
        "embedding_size": 512,
        "eos_token_id": 510,
        "pad_token_id": 511,
    },
    "tokenizer": {"identifier": "bytes"},
    "global_train_batch_size": 16,
    "device_train_microbatch_size": 4,
    "precision": "fp32",
    "max_duration": 10**6,
    "save_interval": None,
    "console_log_interval": 1000,
    "try_load_latest_save": True,
}
SAVES_EACH_STEP = "--save_interval_ephemeral=1"


class Tick(NamedTuple):
    step: int
    time: float
    pid: int


class Clock(Callback):
    """Notes when rank 0 ends each step, and each rank's process."""

    def __init__(self, folder: str) -> None:
        self._folder, self._rank = Path(folder), os.environ["RANK"]

    def on_start(self, number: int) -> None:
        (self._folder / f"rank{self._rank}").write_text(str(os.getpid()))

    def after_step(self, step) -> None:
        if self._rank == "0":
            with (self._folder / "ticks").open("a") as file:
                file.write(f"{step.number} {time.time()} {os.getpid()}\n")


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder, self.agents = folder, list[subprocess.Popen]()

    def ticks(self) -> list[Tick]:
        lines = (line.split() for line in (self.folder / "ticks").read_text().split("\n")[:-1])
        return [Tick(int(step), float(at), int(pid)) for step, at, pid in lines]

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.agents[0].poll() is not None or time.monotonic() > deadline:
                sys.exit((self.folder / "log").read_text())
            time.sleep(0.1)

    def kill(self, victim: str) -> tuple[float, int]:
        """Return the seconds from the death to the end of the next step, and the steps repeated."""
        old, killed_at = self.ticks()[-1].pid, time.time()
        if victim == "node":
            _kill_tree(self.agents[-1])
        else:
            os.kill(int((self.folder / "rank1").read_text()), signal.SIGKILL)
        self.wait_for(lambda: self.ticks()[-1].time > killed_at and self.ticks()[-1].pid != old)
        last = max(tick for tick in self.ticks() if tick.pid == old)
        first = next(tick for tick in self.ticks() if tick.time > last.time)
        return first.time - killed_at, last.step + 1 - first.step


def _kill_tree(agent: subprocess.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(agent.pid)
        for process in (parent, *parent.children(recursive=True)) if agent.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    agent.wait()


@contextmanager
def running(launcher: str, *overrides: str, nodes: int = 1) -> Iterator[Job]:
    """A job of two ranks that has trained a few steps."""
    with tempfile.TemporaryDirectory(prefix="recovery-") as scratch:
        job, port = Job(folder := Path(scratch)), free_port()
        np.random.default_rng(0).integers(0, 500, 1 << 22, dtype=np.uint16).tofile(
            folder / "ids.npy"
        )
        (folder / "ticks").touch()
        own = {
            "data": {"paths": [str(folder / "ids.npy")]},
            "save_folder": str(folder / "run"),
            "callbacks": [{"name": "benchmarks.recovery.Clock", "args": {"folder": scratch}}],
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(SETTINGS | own))
        options = [
            f"--nnodes=1:{nodes}",
            f"--nproc-per-node={2 // nodes}",
            "--local-addr=127.0.0.1",
        ]
        options += [f"--rdzv-endpoint=127.0.0.1:{port}", "--max-restarts=9"]
        if launcher == "launch":
            words = ["olmo_resume", "launch", *options]
        else:
            tuned = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1"
            words = ["torch.distributed.run", *options, "--rdzv-backend=c10d", tuned]
            words += ["-m", "--", "olmo_resume.train"]
        command = [sys.executable, "-m", *words, str(folder / "config.yaml"), *overrides]
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(nodes > 1))}
        try:
            with (folder / "log").open("a") as log:
                for _ in range(nodes):  # The first hosts the rendezvous.
                    job.agents.append(
                        subprocess.Popen(command, stdout=log, stderr=log, env=environment)
                    )
                    job.wait_for(lambda: _is_listening(job.agents[0], port))
            job.wait_for((folder / "rank1").exists)
            job.wait_for(lambda: [t.pid for t in job.ticks()[-5:]] == [_pid_of_rank_0(folder)] * 5)
            yield job
        finally:
            for agent in job.agents:
                _kill_tree(agent)


def _pid_of_rank_0(folder: Path) -> int:
    return int((folder / "rank0").read_text() or 0)


def _is_listening(agent: subprocess.Popen, port: int) -> bool:
    return any(each.laddr.port == port for each in psutil.Process(agent.pid).net_connections())


def failures(_seconds: float) -> None:
    print("| Lost | Launcher | Seconds to the next step | Steps repeated |\n|---|---|---|---|")
    for victim, nodes in (("rank", 1), ("node", 2)):
        seconds = {}
        for launcher, each_step in (
            ("launch", "--recovery.interval=1"),
            ("torchrun", SAVES_EACH_STEP),
        ):
            with running(launcher, each_step, nodes=nodes) as job:
                seconds[launcher], steps = job.kill(victim)
            print(f"| A {victim} | {launcher} | {seconds[launcher]:.2f} | {steps} |", flush=True)
        print(f"| A {victim} | Ratio | {seconds['launch'] / seconds['torchrun']:.2f} | |")


def minute(seconds: float) -> None:
    """The share is the new steps of that time, at the median time of a step, over the time."""
    print(f"| Launcher | Share of {seconds:g} s with one failure that trains |\n|---|---|")
    for launcher, overrides in (("launch", ()), ("torchrun", ("--save_interval_ephemeral=20",))):
        with running(launcher, *overrides) as job:
            first = job.ticks()[-1]
            time.sleep(seconds / 3)
            job.kill("rank")
            time.sleep(max(first.time + seconds - time.time(), 0))
            ticks = job.ticks()
        times = [after.time - before.time for before, after in pairwise(ticks)]
        trained = (ticks[-1].step - first.step) * statistics.median(times)
        print(f"| {launcher} | {trained / (ticks[-1].time - first.time):.3f} |", flush=True)


def overhead(seconds: float) -> None:
    """Each case runs twice, in an order that cancels a steady drift of the machine's speed."""
    cases = {
        "Both off": ("--recovery.interval=null", "--audit.interval=null"),
        "`recovery` at `auto`": ("--audit.interval=null",),
        "Both at `auto`": (),
    }
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for name in (*cases, *reversed(cases)):
        with running("launch", *cases[name]) as job:
            agent = psutil.Process(job.agents[0].pid)
            family = [agent, *agent.children(recursive=True)]
            first, used = job.ticks()[-1], _processor_seconds(family)
            time.sleep(seconds / 4)
            last, used = job.ticks()[-1], _processor_seconds(family) - used
        steps = last.step - first.step
        found[name].append((steps / (last.time - first.time), steps / used))
    print("| Settings | Tokens/s, against both off | For each processor second |\n|---|---|---|")
    for name, rates in found.items():
        by_clock, by_processor = np.mean(rates, axis=0) / np.mean(found["Both off"], axis=0)
        print(f"| {name} | {by_clock:.3f} | {by_processor:.3f} |")


def _processor_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def calculate(_seconds: float) -> None:
    state_gb, step_tokens, tokens_per_gpu_second = 7.3 * 12, 4 * 2**20, 8_000
    to_host, over_tcp = 20.0, 3.0  # GB/s, for a GPU and for a node of eight.
    fixed_stall, start, requeue, save_interval = 0.03, 30.0, 300.0, 1000
    print(
        "| GPUs | Sharding | Host memory of a node | Stall | `auto` | Load after a lost node "
        "| Lost in a failure | With a requeue |\n" + "|---" * 8 + "|"
    )
    for gpus in (64, 512):
        step = step_tokens / gpus / tokens_per_gpu_second
        for sharding, node_gb, sent in (("Full", state_gb * 8 / gpus, 1), ("Hybrid", state_gb, 0)):
            stall, copy = fixed_stall + node_gb / 8 / to_host, sent * node_gb / over_tcp
            interval = max(steps_between_snapshots(stall, step), math.ceil(copy / step))
            load = max(node_gb / 8 / to_host, copy)
            lost = 10 + start + load + interval * step / 2 + copy  # 10 s to miss a silent node.
            print(
                f"| {gpus} | {sharding} | {2 * (1 + sent) * node_gb:.0f} GB | {stall:.2f} s "
                f"| Every {interval} | {load:.1f} s | {lost:.0f} s "
                f"| {requeue + start + save_interval * step / 2:,.0f} s |"
            )


def main() -> None:
    parts = {each.__name__: each for each in (failures, minute, overhead, calculate)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seconds", type=float, default=60, help="of `minute` and `overhead`")
    args = parser.parse_args()
    parts[args.part](args.seconds)


if __name__ == "__main__":
    main()
