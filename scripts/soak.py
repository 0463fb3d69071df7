"""Kills a run with SIGKILL again and again, and checks that it ends as if it had never stopped.

Every step is saved. A kill falls on one rank or on the whole job, at a random moment: of start-up,
of the job's first save, or of the steps and saves after that. The seed fixes the choices, though
not what the machine is doing when each one lands.

With --bucket each job starts on an empty disk, and the run lasts only in a SeaweedFS server on
loopback, behind a proxy that injects faults. Kills that aim at a save then fall while the
proxy holds one of an upload's writes. That needs `weed` on PATH or in WEED, and pytest.

With --launch one job of three nodes, under `olmo-resume launch`, outlives all the failures. Ranks
and nodes are killed or frozen in steps, snapshots, saves, audits, stages and recoveries. That
needs pytest too.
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
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.checkpoint.layout import SAVING, local_steps
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.gather.joining import gather
from olmo_resume.errors import CheckpointError
from olmo_resume.launch.local import LocalJob
from olmo_resume.runs import history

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
        self.start_seconds, self.environment = 1.0, {}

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
        options = {"ranks_per_node": per_node, "environment": self.environment}
        return LocalJob(ranks, train, disks, arguments, log=self.log, **options)

    def newest_step(self) -> int:
        return max((step for disk in self.disks for step in local_steps(disk / "run")), default=-1)

    def events(self, kind: str) -> list[dict]:
        return [e for e in history.read_events(self.disks[0] / "run") if e["event"] == kind]

    def drafts(self) -> set[Path] | set[str]:
        return {path for disk in self.disks for path in disk.glob(f"run/{SAVING}*")}

    def wait_for(self, condition: Callable[[], object], job: LocalJob) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.require(job.running, "the job ended by itself")
            self.require(time.monotonic() < deadline, "the job hangs")
            time.sleep(0.005)

    def reach_inside_save(self, job: LocalJob) -> None:
        """On a disk, the draft that was waited for shows that a save has just begun."""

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
                used = re.search(r"from \S*step(\d+)", self.log.read_text())
                self.require(int(used[1] if used else -1) == before, f"step {before} was not used")
                self.wait_for(lambda: self.drafts() - leftovers or self.newest_step() > before, job)
                self.start_seconds = min(time.monotonic() - began, 2 * self.start_seconds)
                if aim == "save":
                    self.reach_inside_save(job)
                else:
                    self.wait_for(lambda: self.newest_step() > before, job)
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
        self.check_end()
        return last

    def check_end(self) -> None:
        self.require(not self.events("damage"), "a kill left a damaged checkpoint")
        self.require(not self.drafts(), "leftovers remain")


class BucketSoak(Soak):
    """After every write to the bucket, and before the next, its newest checkpoint is checked."""

    def __init__(self, root: Path, seed: int, servers: ExitStack) -> None:
        sys.path.insert(0, str(Path(__file__).parent.parent))
        from tests import s3
        from tests.checkpoint.proxy import FAULTS, proxy_to

        super().__init__(root, seed, node_local=False)
        s3.close_clouds()
        server = servers.enter_context(s3.running())
        self.client, self.url = server.client(), server.url()
        self.proxy = servers.enter_context(proxy_to(server))
        self.proxy.fault, self.proxy.changed = self.choose_fault, self.check_bucket
        self.environment, self.faults = self.proxy.environment, list(FAULTS)
        self.fault_random, self.fault_rate, self.outage = random.Random(seed), 0.0, (0.0, 0.0)
        self.safe_step = -1
        self.unfinished: set[str] = set()
        self.loads: dict[str, bool] = {}  # By the names and ETags of a checkpoint's files.
        self.writes_to_pass: list[bool] = []  # Popped at each write. At a False, it is held.
        self.holding, self.killed = threading.Event(), threading.Event()

    def reach_inside_save(self, job: LocalJob) -> None:
        """Hold one write: of rows, a shard or a manifest, or a deletion of an outdated upload."""
        self.writes_to_pass = [False] + [True] * self.random.randrange(12)
        self.wait_for(self.holding.is_set, job)
        self.tally["inside an upload"] += 1

    def choose_fault(self, method: str, _path: str) -> str | None:
        with suppress(IndexError):
            if method not in ("GET", "HEAD") and not self.writes_to_pass.pop():
                self.holding.set()
                self.killed.wait()
                return self.fault_random.choice(("drop", None))  # It is lost, or arrives late.
        if self.outage[0] < time.monotonic() < self.outage[1]:
            return "drop"
        if self.fault_random.random() < self.fault_rate:
            return self.fault_random.choice(self.faults)
        return None

    def check_bucket(self) -> None:
        bucket, prefix = self.url.removeprefix("s3://").split("/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        folders: dict[str, dict[str, str]] = {}
        for item in pages.search("Contents[]"):
            if item and (found := re.fullmatch(r"\w+/(step[\w.]+)/(.+)", item["Key"])):
                folders.setdefault(found[1], {})[found[2]] = item["ETag"]
        steps = {name: int(name[4:].partition(".")[0]) for name in folders}
        whole = [name for name in folders if "manifest.json" in folders[name]]
        whole.sort(key=steps.__getitem__, reverse=True)
        newest = next((steps[name] for name in whole if self.is_loadable(name, folders[name])), -1)
        if newest < self.safe_step:  # An older one would not do: step 0 is kept for good.
            raise RuntimeError(f"step {self.safe_step} is lost, and {newest} is the newest")
        self.unfinished = {name for name in folders.keys() - whole if steps[name] > newest}
        self.safe_step = max(newest, self.safe_step)
        self.tally["states of the bucket checked"] += 1

    def is_loadable(self, name: str, files: dict[str, str]) -> bool:
        if (key := f"{name} {files}") not in self.loads:
            with tempfile.TemporaryDirectory(dir=self.root) as scratch:
                try:
                    gather([f"{self.url}/{name}"], Path(scratch, "whole"))  # Checks every byte.
                    self.loads[key] = True
                except CheckpointError:
                    self.loads[key] = False
        return self.loads[key]

    def newest_step(self) -> int:
        self.require(not self.proxy.errors, f"the bucket fails its check: {self.proxy.errors}")
        return self.safe_step

    def drafts(self) -> set[str]:
        return self.unfinished

    def start(self, disks: list[Path], ranks: int, *overrides: str) -> LocalJob:
        if disks is self.disks:
            shutil.rmtree(disks[0] / "run", ignore_errors=True)
            overrides += (f"--remote_save_folder={self.url}", "--save_interval=10")
            self.fault_rate = self.random.choice((0.02, 0.1, 0.2))
            begins = time.monotonic() + 2 * self.random.random() * self.start_seconds
            self.outage = begins, begins + self.random.choice((0, 0, 1))
        return super().start(disks, ranks, *overrides)

    def kill_once(self) -> None:
        self.holding.clear()
        self.killed.clear()
        try:
            super().kill_once()
        finally:
            self.killed.set()
        self.proxy.settle()  # What a killed job has sent may still arrive.

    def check_end(self) -> None:
        self.proxy.settle()
        self.require(self.newest_step() > 0, "nothing was uploaded")
        self.require(tensors(self.url) == tensors(self.root / "final"), "the bucket's copy differs")
        self.tally.update({f"faults '{name}'": n for name, n in self.proxy.injected.items()})


def logged(run: Path) -> list[str]:
    """Each step's row, less what depends on the machine's speed, and its instances."""
    timed = ("throughput/", "System/")
    rows = [{k: v for k, v in r.items() if not k.startswith(timed)} for r in history.read_rows(run)]
    return [json.dumps(item, sort_keys=True) for item in (*rows, *history.read_indices(run))]


def tensors(location: Path | str) -> dict[str, bytes]:
    source = open_checkpoint(location)
    return {name: source.read(name).numpy().tobytes() for name in source.specs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--node-local", action="store_true", help="two nodes with private disks")
    mode.add_argument("--bucket", action="store_true", help="a faulty bucket, and no lasting disk")
    mode.add_argument("--launch", action="store_true", help="one job that recovers by itself")
    parser.add_argument(
        "--hybrid", action="store_true", help="with --launch: a replica on each node"
    )
    parser.add_argument("--folder", type=Path, help="on the disk to try (default: temporary)")
    args, began = parser.parse_args(), time.monotonic()
    if args.hybrid and not args.launch:
        parser.error("--hybrid needs --launch")
    root = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder)).absolute()
    if args.launch:
        sys.path.insert(0, str(Path(__file__).parent.parent))
        from tests.launch.soak import soak_one_job

        print(soak_one_job(root, failures=args.kills, seed=args.seed, hybrid=args.hybrid))
        shutil.rmtree(root)
        return
    # Each start is then a fork of a process that has imported the trainer, and run none of it.
    forkserver.set_forkserver_preload(
        ["olmo_resume.trainer.main", "olmo_resume.train", "torch._dynamo"]
    )
    forkserver.ensure_running()
    with ExitStack() as servers:
        if args.bucket:
            soak: Soak = BucketSoak(root, args.seed, servers)
        else:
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
