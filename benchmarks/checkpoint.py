"""What a checkpoint costs on 2 ranks, beside stock DCP, olmo-core and the physical limits.

The state is a transformer's fp32 weights and two moments, as DTensors sharded by rows. The
contenders take turns in each round, and the median round is reported, for the slower rank.
olmo-core does not fsync, so its files are synced for it before they count as durable.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ByRows

from benchmarks import checkpoint_scale
from olmo_resume.checkpoint.source import Description
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.shards import shard_of
from olmo_resume.distributed.world import World, join_world
from olmo_resume.launch.local import LocalJob
from olmo_resume.progress import Progress

LAYERS = 12
OURS, LIMIT = "olmo-resume", "limit"


def make_state(world: World, gigabytes: float) -> dict[str, DTensor]:
    """Each layer has 16 width² weights. The width is rounded up, so the size is at least this."""
    width = int((gigabytes * 1e9 / (12 * 16 * LAYERS)) ** 0.5) // 8 * 8 + 8
    layer = {"att_proj": (3, 1), "attn_out": (1, 1), "ff_proj": (8, 1), "ff_out": (1, 4)}
    shapes = {name: (rows * width, columns * width) for name, (rows, columns) in layer.items()}
    shapes |= dict.fromkeys(("attn_norm", "ff_norm", "q_norm", "k_norm"), (width,))
    mesh = init_device_mesh(world.device.type, (world.size,))
    return {
        f"{group}/blocks.{index}.{name}": DTensor.from_local(
            torch.rand(shape[0] // world.size, *shape[1:], device=world.device), mesh, [ByRows(0)]
        )
        for group in ("model", "exp_avg", "exp_avg_sq")
        for index in range(LAYERS)
        for name, shape in shapes.items()
    }


def each_file(folder: Path, act) -> None:
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        act(descriptor)
        os.close(descriptor)


class Limit:
    """A memcpy of each tensor; one write and fsync of ready bytes; one read into ready memory."""

    def __init__(self, world: World, state: dict[str, DTensor], root: Path) -> None:
        self.sources = [tensor.to_local().flatten() for tensor in state.values()]
        self.joined = torch.cat(self.sources)
        self.buffer = torch.from_numpy(np.ones(len(self.joined), np.float32))  # In huge pages.
        if self.joined.is_cuda:
            self.buffer = self.buffer.pin_memory()
        self.targets = self.buffer.split([len(source) for source in self.sources])
        self.name = f"rank{world.rank}"

    @staticmethod
    def memcpy(target: torch.Tensor, source: torch.Tensor) -> None:
        if source.is_cuda:
            target.copy_(source)
        else:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)

    def stall(self) -> None:
        for target, source in zip(self.targets, self.sources, strict=True):
            self.memcpy(target, source)

    def stall_if_joined(self) -> None:
        """Were the state one block, libc could copy it past the CPU's caches."""
        self.memcpy(self.buffer, self.joined)

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with (folder / self.name).open("wb") as file:
            file.write(self.buffer.numpy())
            file.flush()
            os.fsync(file.fileno())

    def load(self, folder: Path) -> None:
        with (folder / self.name).open("rb") as file:
            file.readinto(self.buffer.numpy())


class Ours:
    def __init__(self, world: World, state: dict[str, DTensor], root: Path) -> None:
        self.store = CheckpointStore(TrainConfig(save_folder=str(root / OURS)), world)
        self.shards = {name: shard_of(tensor, world.rank) for name, tensor in state.items()}

    def save(self, folder: Path):
        self.store.save(Description(Progress(1)), self.shards, bytes(8000), ephemeral=False)
        return self.store.wait

    def load(self, folder: Path) -> None:
        self.store.restore(str(folder), lambda source: source.load(self.shards))


class Peer:
    def __init__(self, save, load, syncs: bool, world: World, state, root: Path) -> None:
        self._save, self._load, self._syncs, self._world = save, load, syncs, world
        self._state, self._group = state, dist.new_group(backend="gloo")

    def save(self, folder: Path):
        outcome = self._save(folder, self._state, process_group=self._group)

        def finish() -> None:
            if hasattr(outcome, "result"):
                outcome.result()
            if not self._syncs:
                self._world.gather(None)
                each_file(folder, os.fsync)

        return finish

    def load(self, folder: Path) -> None:
        self._load(folder, self._state, process_group=self._group)


def contenders() -> dict[str, object]:
    def stock(function):
        return lambda folder, state, **options: function(state, checkpoint_id=folder, **options)

    found = {
        LIMIT: Limit,
        OURS: Ours,
        "DCP": partial(Peer, stock(dcp.save), stock(dcp.load), True),
        "DCP async": partial(Peer, stock(dcp.async_save), stock(dcp.load), True),
    }
    if not find_spec("olmo_core"):
        return found
    from olmo_core.distributed import checkpoint as core

    return found | {
        "olmo-core": partial(Peer, core.save_state_dict, core.load_state_dict, False),
        "olmo-core async": partial(Peer, core.async_save_state_dict, core.load_state_dict, False),
    }


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_rank(root: Path, gigabytes: float, rounds: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with join_world(600) as world:
        state, figures = make_state(world, gigabytes), defaultdict(lambda: defaultdict(list))
        probes = {name: tensor.to_local().sum() for name, tensor in state.items()}
        players = {name: make(world, state, root) for name, make in contenders().items()}

        def timed(work) -> float:
            world.gather(None)
            started = time.perf_counter()
            work()
            return max(world.gather(time.perf_counter() - started))

        def save(name: str, folder: Path) -> None:
            world.gather(None)
            started = time.perf_counter()
            finish = players[name].save(folder)
            stall = time.perf_counter() - started
            finish()
            durable = time.perf_counter() - started
            figures[name]["stall"].append(max(world.gather(stall)))
            figures[name]["durable"].append(max(world.gather(durable)))

        def forget(descriptor: int) -> None:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

        for turn in range(1 + rounds):  # The first is for memory, and pays for the buffers.
            for name, player in players.items():
                folder = root / name
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
                before = resident_bytes("VmRSS")
                if name == LIMIT:
                    figures[name]["stall"].append(timed(player.stall))
                    figures[name]["stall_if_joined"].append(timed(player.stall_if_joined))
                    figures[name]["durable"].append(timed(partial(player.write, folder)))
                else:
                    save(name, folder)
                if turn == 0:
                    extra = max(world.gather(resident_bytes("VmHWM") - before))
                    figures[name] = defaultdict(list, first_stall=figures[name]["stall"])
                    figures[name]["memory"].append(extra)
                elif "async" not in name:
                    each_file(folder, forget)
                    for cache in ("cold", "warm"):
                        for tensor in state.values() if name != LIMIT else ():
                            tensor.to_local().zero_()
                        figures[name][f"load_{cache}"].append(timed(partial(player.load, folder)))
                        assert all(t.to_local().sum() == probes[n] for n, t in state.items()), name
                world.gather(None)
                world.on_rank_zero(lambda folder=folder: (shutil.rmtree(folder), os.sync()))
        if world.rank == 0:
            result = {
                "state_bytes": sum(4 * tensor.numel() for tensor in state.values()),
                "ranks": world.size,
                "medians": {
                    name: {figure: statistics.median(values) for figure, values in found.items()}
                    for name, found in figures.items()
                },
            }
            (root / "result.json").write_text(json.dumps(result))


def measure(root: Path, ranks: int, gigabytes: float, rounds: int) -> dict:
    job = LocalJob(ranks, measure_rank, root, gigabytes, rounds, log=root / "log")
    if any(job.wait()):
        sys.exit((root / "log").read_text())
    return json.loads((root / "result.json").read_text())


def targets(result: dict) -> list[tuple[str, float, float]]:
    """Each figure, as a ratio, and the most that it may be."""
    found = result["medians"]
    ours, limit = found[OURS], found[LIMIT]
    loads = [
        (f"{cache} load / faster peer's", ours[key] / min(found[p][key] for p in peers), 1.0)
        for peers in [found.keys() & {"DCP", "olmo-core"}]
        for cache, key in (("cold", "load_cold"), ("warm", "load_warm"))
    ]
    return [
        ("stall / memcpy", ours["stall"] / limit["stall"], 1.3),
        ("stall / DCP async's", ours["stall"] / found["DCP async"]["stall"], 0.5),
        ("durable / write and fsync", ours["durable"] / limit["durable"], 1.25),
        *loads,
        ("extra memory / own shard", ours["memory"] * result["ranks"] / result["state_bytes"], 1.1),
    ]


def show_target(name: str, ratio: float, most: float) -> None:
    print(f"  {name:<34} {ratio:5.2f}  at most {most:<4}  {'met' if ratio <= most else 'MISSED'}")


def show(result: dict) -> None:
    print(f"\n{result['state_bytes'] / 1e9:.2f} GB of state on {result['ranks']} ranks")
    columns = ("stall", "first_stall", "durable", "load_cold", "load_warm")
    print(" " * 17 + "".join(f"{c.replace('_', ' ') + ' s':>15}" for c in columns) + "   extra MB")
    for name, found in result["medians"].items():
        cells = "".join(f"{found[c]:15.4f}" if c in found else " " * 15 for c in columns)
        print(f"  {name:<15}{cells}{found['memory'] / 1e6:11.0f}")


def show_targets(result: dict) -> None:
    for target in targets(result):
        show_target(*target)
    ratio = result["medians"][OURS]["stall"] / result["medians"][LIMIT]["stall_if_joined"]
    print(f"  {'stall / one copy of a joined block':<34} {ratio:5.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of state; a tenth runs too")
    parser.add_argument("--instances", type=int, help="for the start (default: 100M a gigabyte)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=min(torch.cuda.device_count(), 2) or 2)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: temporary)")
    parser.add_argument("--only", choices=("save", "start", "scale"), help="one part alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    args, report = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        root = Path(scratch)
        if args.only in (None, "save"):
            for name, gigabytes in (("full", args.gigabytes), ("tenth", args.gigabytes / 10)):
                report[name] = measure(root, args.ranks, gigabytes, args.rounds)
                show(report[name])
                if name == "full":  # The tenth is there to show growth.
                    show_targets(report[name])
            report["targets"] = [
                {"name": name, "ratio": ratio, "at_most": most, "met": ratio <= most}
                for name, ratio, most in targets(report["full"])
            ]
            full, tenth = (report[name]["medians"][OURS] for name in ("full", "tenth"))
            size = report["full"]["state_bytes"] / report["tenth"]["state_bytes"]
            growth = ", ".join(f"{key} {full[key] / tenth[key]:.1f}x" for key in full)
            print(f"\nFor {size:.1f}x the state: {growth}")
        if args.only in (None, "start"):
            instances = args.instances or int(1e8 * min(args.gigabytes, 1))
            found = report["start"] = checkpoint_scale.start(
                root, args.ranks, instances, args.rounds
            )
            print(f"\nStart to first step, {instances:,} instances")
            print(f"  from step 1: {found['early_seconds']:.3f} s")
            print(f"  from step {found['late_step']:,}: {found['late_seconds']:.3f} s")
            print(f"  shuffled again: {'YES' if found['reshuffled'] else 'no'}")
            show_target("late / early", found["late_seconds"] / found["early_seconds"], 1.1)
        if args.only in (None, "scale"):
            report["scale"] = [checkpoint_scale.commit(root, ranks) for ranks in (8, 64, 512, 4096)]
            print("\nSYNTHETIC: rank 0's work for OLMo-2 7B, in one process, with no shard written")
            print("  ranks  manifest kB  a rank's report B  commit s  open s")
            for row in report["scale"]:
                print(
                    f"  {row['ranks']:5}  {row['manifest_bytes'] / 1e3:11.0f}  "
                    f"{row['report_bytes']:17}  {row['commit_seconds']:8.3f}  "
                    f"{row['open_seconds']:6.3f}"
                )
    if args.json:
        args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
