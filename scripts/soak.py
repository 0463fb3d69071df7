"""Kills a run with SIGKILL again and again, and checks that it ends as if it had never stopped.

Every step is saved. A kill falls on one rank or on the whole job, at a random moment: of start-up,
of the job's first save, or of the steps and saves after that. The seed fixes the choices, though
not what the machine is doing when each one lands.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.checkpoint.layout import SAVING, local_steps
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.launch.local import LocalJob
from olmo_resume.tools.gather import gather
from olmo_resume.tracking import history

SETTINGS = {
    "model": {
        **{"d_model": 32, "n_heads": 2, "n_layers": 2, "max_sequence_length": 16, "rope": True},
        **{"vocab_size": 101, "embedding_size": 101, "eos_token_id": 99, "pad_token_id": 100},
        **{"attention_dropout": 0.1, "residual_dropout": 0.1, "embedding_dropout": 0.1},
    },
    "scheduler": {"t_warmup": 20},
    "tokenizer": {"identifier": "bytes"},
    "global_train_batch_size": 8,
    "device_train_microbatch_size": 2,
    "precision": "fp32",
    "softmax_auxiliary_loss": True,
    "max_duration": 1_000_000,
    "save_folder": "run",
    "save_interval": 3,
    "save_interval_ephemeral": 1,
    "save_num_checkpoints_to_keep": 1,
    "try_load_latest_save": True,
    "hang_timeout": 120,
    "checkpoint": {"on_mismatch": "stop"},
}
PATIENCE_SECONDS = 300


def train(disks: list[Path], arguments: list[str]) -> int:
    from olmo_resume.train import main

    os.chdir(disks[int(os.environ["GROUP_RANK"]) % len(disks)])
    return main(arguments)


class Soak:
    def __init__(self, root: Path, seed: int, node_local: bool) -> None:
        self.root, self.random, self.node_local = root, random.Random(seed), node_local
        self.disks = [root / f"disk{number}" for number in range(2 if node_local else 1)]
        self.log, self.tally = root / "log", Counter[str]()
        for disk in (*self.disks, root / "straight"):
            disk.mkdir()
        tokens = np.random.default_rng(seed).integers(0, 100, 300 * 16, dtype=np.uint16)
        tokens.tofile(root / "tokens.npy")
        data = {"data": {"paths": [str(root / "tokens.npy")]}}
        (root / "config.yaml").write_text(yaml.safe_dump(SETTINGS | data))
        self.start_seconds = 1.0

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            sys.exit(f"{self.log.read_text()}\nFAILED: {problem}. The files are in {self.root}.")

    def start(self, disks: list[Path], ranks: int, *overrides: str) -> LocalJob:
        self.log.write_text("")
        arguments = [str(self.root / "config.yaml"), *overrides]
        if len(disks) > 1:
            arguments += ["--checkpoint.node_local=true"]
            disks = self.random.sample(disks, len(disks))  # Nodes come back in any order.
        per_node = 1 if len(disks) > 1 else None
        return LocalJob(ranks, train, disks, arguments, log=self.log, ranks_per_node=per_node)

    def newest_step(self) -> int:
        return max((step for disk in self.disks for step in local_steps(disk / "run")), default=-1)

    def events(self, kind: str) -> list[dict]:
        return [e for e in history.read_events(self.disks[0] / "run") if e["event"] == kind]

    def drafts(self) -> set[Path]:
        return {path for disk in self.disks for path in disk.glob(f"run/{SAVING}*")}

    def wait_for(self, condition: Callable[[], object], job: LocalJob) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.require(job.running, "the job ended by itself")
            self.require(time.monotonic() < deadline, "the job hangs")
            time.sleep(0.005)

    def kill_once(self) -> None:
        ranks = 2 if self.node_local else self.random.choice((1, 2, 2, 2, 3))
        victim = self.random.choice((None, self.random.randrange(ranks))) if ranks > 1 else None
        (aim,) = self.random.choices(("start", "steps", "save"), (1, 2, 2))
        moment, grace = self.random.random(), self.random.random()
        before, leftovers, began = self.newest_step(), self.drafts(), time.monotonic()
        job = self.start(self.disks, ranks)
        try:
            if aim != "start":
                self.wait_for(lambda: re.search("new weights|Resuming", self.log.read_text()), job)
                used = before < 0 or re.search(rf"from \S*step{before}\b", self.log.read_text())
                self.require(used, f"the job did not resume from step {before}")
                self.wait_for(lambda: self.drafts() - leftovers or self.newest_step() > before, job)
                self.start_seconds = min(time.monotonic() - began, 2 * self.start_seconds)
            time.sleep(moment * self.start_seconds * {"start": 1, "steps": 0.5, "save": 0.03}[aim])
            self.require(all(p.is_alive() for p in job.processes), "a rank ended by itself")
            job.send(signal.SIGKILL, victim)
            if victim is not None:
                time.sleep(0.2 * grace)  # The others go on for a while, as under torchrun.
        finally:
            job.wait(0)
        self.tally["whole jobs" if victim is None else "single ranks"] += 1
        self.tally["during start-up"] += aim == "start"
        self.tally["left a save unfinished"] += bool(self.drafts() - leftovers)
        self.require(self.newest_step() >= before, "a committed checkpoint was lost")

    def finish(self) -> int:
        last = max(self.newest_step(), 0) + 5
        for disks in (self.disks, [self.root / "straight"]):
            quiet = [] if disks is self.disks else ["--save_interval_ephemeral=null"]
            job = self.start(disks, 2, f"--stop_at={last}", *quiet)
            self.require(job.wait(PATIENCE_SECONDS + last) == [0, 0], "the run did not end")
        straight, runs = self.root / "straight/run", [disk / "run" for disk in self.disks]
        gather([str(run) for run in runs], self.root / "final")
        self.require(len(logged(straight)) == 2 * last, "the uninterrupted run's log is short")
        self.require(all(logged(run) == logged(straight) for run in runs), "the logs differ")
        self.require(tensors(self.root / "final") == tensors(straight), "the final states differ")
        self.require(not self.events("damage"), "a kill left a damaged checkpoint")
        self.require(not self.drafts(), "leftovers remain")
        return last


def logged(run: Path) -> list[str]:
    """Each step's row, less what depends on the machine's speed, and its instances."""
    timed = ("throughput/", "System/")
    rows = [{k: v for k, v in r.items() if not k.startswith(timed)} for r in history.read_rows(run)]
    return [json.dumps(item, sort_keys=True) for item in (*rows, *history.read_indices(run))]


def tensors(location: Path) -> dict[str, bytes]:
    source = open_checkpoint(location)
    return {name: source.read(name).numpy().tobytes() for name in source.specs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--node-local", action="store_true", help="two nodes with private disks")
    parser.add_argument("--folder", type=Path, help="on the disk to try (default: temporary)")
    args, began = parser.parse_args(), time.monotonic()
    root = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder)).absolute()
    # Each start is then a fork of a process that has imported the trainer, and run none of it.
    forkserver.set_forkserver_preload(
        ["olmo_resume.trainer.job", "olmo_resume.train", "torch._dynamo"]
    )
    forkserver.ensure_running()
    soak = Soak(root, args.seed, args.node_local)
    for kills in range(1, args.kills + 1):
        soak.kill_once()
        if kills % 10 == 0:
            print(f"{kills} kills, newest checkpoint at step {soak.newest_step()}", flush=True)
    steps = soak.finish()
    print(f"{args.kills} kills: {', '.join(f'{n} {what}' for what, n in soak.tally.items())}.")
    print(
        f"All {steps} steps, the final weights and the moments equal the uninterrupted run's, "
        f"bit for bit ({time.monotonic() - began:.0f} s)."
    )
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
