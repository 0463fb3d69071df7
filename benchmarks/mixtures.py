"""What data costs: 10^10 instances beside 10^6, 10,000 files beside 1,000, 20 sources beside none.

All use the real trainer. The large files are sparse, so they take no room. The two trainers of the
last comparison read the same files, stay alive and take turns, as in `benchmarks.throughput`.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks.peers.contender import Contender
from benchmarks.peers.workload import WORKLOADS, Workload
from benchmarks.throughput import megabytes, row

SOURCES, FILES = 20, 100
# Its steps are short and its batches hold many instances, so the data's part is as large as may be.
SMALL = Workload(64, 2, 2, 512, 32, 32)
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def write_config(
    folder: Path, work: Workload, instances: int, *, mixed: bool, files: int = FILES
) -> str:
    """A config over files that hold this many instances. Only their beginnings are not zeros."""
    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{number}.npy") for number in range(files)]
    size_bytes = instances // len(paths) * work.length * 2
    for number, path in enumerate(paths):
        with open(path, "wb") as file:
            count = min(size_bytes // 2, 1 << 16)
            np.random.default_rng(number).integers(0, 250, count, np.uint16).tofile(file)
            file.truncate(size_bytes)
    work.write(config := folder / f"{'mixed' if mixed else 'plain'}.yaml", 1, False)
    sources = {f"s{n}": {"paths": paths[n::SOURCES], "weight": 1 + n} for n in range(SOURCES)}
    data = {"sources": sources} if mixed else {"paths": paths}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"data": data}))
    return str(config)


def one_step(folder: Path, *arguments: str) -> tuple[float, float]:
    """The seconds and peak megabytes of a job that starts, takes a step and saves."""
    started = time.perf_counter()
    with closing(Contender("ours", [*arguments, "--stop_after=1"], folder, 1, _ONE_THREAD)) as job:
        while not (report := job.report())["finished"]:
            job.grant(1)
    return time.perf_counter() - started, megabytes(report)


def starts(scratch: Path, rounds: int) -> list[dict]:
    """Each run begins half way through its data, and is then resumed."""
    sizes = 10**10, 10**6
    configs = [write_config(scratch / str(size), SMALL, size, mixed=True) for size in sizes]
    found = np.empty((2, 2, len(sizes), rounds))
    for turn in range(rounds):
        for side in (0, 1)[:: -1 if turn % 2 else 1]:
            half = sizes[side] // 2 // (SMALL.tokens_per_step(1) // SMALL.length)
            flags = configs[side], f"--fast_forward_batches={half}"
            first, second = (scratch / f"{job}-{turn}-{side}" for job in ("start", "resume"))
            found[0, :, side, turn] = one_step(first, *flags)
            found[1, :, side, turn] = one_step(second, *flags, f"--load_path={first / 'run'}")
    return [
        row(f"{job}, {unit}: 10^10 instances / 10^6", *found[j, u].tolist())
        for j, job in enumerate(("start", "resume"))
        for u, unit in enumerate(("seconds", "peak MB"))
    ]


def cpu_seconds(folder: Path, *arguments: str) -> float:
    """Of a job that starts, takes a step and saves, but for importing torch."""
    with closing(Contender("ours", [*arguments, "--stop_after=1"], folder, 1, _ONE_THREAD)) as job:
        reports = [job.report()]
        while not reports[-1]["finished"]:
            job.grant(1)
            reports.append(job.report())
    return sum(report["cpu_seconds"] for report in reports)


def many_files(scratch: Path, rounds: int) -> list[dict]:
    """The CPU time that `data.paths` takes beyond that of 10 files."""
    counts = 10_000, 1_000, 10
    found = np.empty((2, len(counts), rounds))
    for side, count in enumerate(counts):
        config = write_config(scratch / f"{count}", SMALL, 64 * count, mixed=False, files=count)
        for turn in range(rounds):
            first, second = (scratch / f"{job}-{turn}-of-{count}" for job in ("start", "resume"))
            found[0, side, turn] = cpu_seconds(first, config)
            found[1, side, turn] = cpu_seconds(second, config, f"--load_path={first / 'run'}")
    extra = found[:, :2] - np.median(found[:, 2:], axis=2, keepdims=True)
    return [
        row(f"{job}, extra CPU seconds: 10,000 files / 1,000", *extra[j].tolist())
        for j, job in enumerate(("start", "resume"))
    ]


def speed(scratch: Path, work: Workload, rounds: int, steps: int, clock: str) -> list[dict]:
    rates: dict[bool, list[float]] = {True: [], False: []}
    configs = {
        mixed: write_config(scratch / "speed", work, 200_000, mixed=mixed) for mixed in rates
    }
    with ExitStack() as stack:
        running = {}
        for mixed, config in configs.items():
            contender = Contender("ours", [config], scratch / f"speed-{mixed}", 1, _ONE_THREAD)
            running[mixed] = stack.enter_context(closing(contender))
            contender.report()
        for turn in range(-1, rounds):
            for mixed in list(rates)[:: -1 if turn % 2 else 1]:
                running[mixed].grant(steps)
                seconds = running[mixed].report()[clock]
                rates[mixed] += [work.tokens_per_step(1) * steps / seconds] * (turn >= 0)
    return [row(f"tokens/s: {SOURCES} sources / data.paths", *rates.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--starts", type=int, default=3, help="timed starts and resumes at each size; may be 0")
    add("--files", type=int, default=2, help="the same, at each number of files; may be 0")
    add("--rounds", type=int, default=20, help="timed turns for each trainer; may be 0")
    add("--steps", type=int, default=16, choices=range(1, 256), metavar="N", help="in a turn")
    add("--workload", choices=WORKLOADS, help="for the turns; default: a very small model")
    add("--clock", choices=("seconds", "cpu_seconds"), default="seconds", help="for the turns")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mixtures-") as scratch:
        rows = starts(Path(scratch), options.starts) if options.starts else []
        rows += many_files(Path(scratch), options.files) if options.files else []
        if options.rounds:
            work = WORKLOADS.get(options.workload, SMALL)
            rows += speed(Path(scratch), work, options.rounds, options.steps, options.clock)
    print("| Figure | First | Second | Ratio (range) |\n|---|---|---|---|")
    for found in rows:
        first, second = (found[side]["median"] for side in ("ours", "theirs"))
        ratios = found["ratio"]["samples"]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {found['name']} | {first:,.2f} | {second:,.2f} | {spread} |")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
