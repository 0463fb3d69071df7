"""Whether a long run stays quick to resume and to read, and whether the trainer's memory is flat.

The long run has a thousand real checkpoints, from its last thousand steps. The rows before those
are copies of real ones. Commands are timed as a user waits for them, imports included.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
import yaml

from olmo_resume.launch.local import LocalJob
from olmo_resume.runs import history

SMALL_STEPS = 30
SETTINGS = {
    "model": {
        **{"d_model": 8, "n_heads": 1, "n_layers": 1, "max_sequence_length": 8, "rope": True},
        **{"vocab_size": 64, "embedding_size": 64, "eos_token_id": 62, "pad_token_id": 63},
    },
    "tokenizer": {"identifier": "bytes"},
    "global_train_batch_size": 2,
    "device_train_microbatch_size": 2,
    "precision": "fp32",
    "softmax_auxiliary_loss": True,
    "max_duration": 10**9,
    "console_log_interval": 1000,
    "try_load_latest_save": True,
}


def train_from(step: int, arguments: list[str]) -> int:
    """The real trainer, with its count of steps begun at `step`."""
    from olmo_resume.train import main
    from olmo_resume.trainer.job import Extension

    class BeginLate(Extension):
        def after_load(self, job, *, fresh):
            if fresh:
                late = replace(job.state.progress, step=step)
                job.state = job.state.at(late)

    return main(arguments, extensions=[BeginLate()])


def start(config: Path, folder: Path, first_step: int, *overrides: str) -> LocalJob:
    arguments = [str(config), f"--save_folder={folder}", *overrides]
    return LocalJob(1, train_from, first_step, arguments, log=folder.with_suffix(".log"))


def finish(job: LocalJob, folder: Path) -> None:
    if job.wait() != [0]:
        sys.exit(folder.with_suffix(".log").read_text())


def make_run(config: Path, folder: Path, steps: int, checkpoints: int) -> None:
    first = steps - checkpoints
    finish(start(config, folder, first, f"--stop_at={steps}", "--save_interval=1"), folder)
    for path in (folder / history.METRICS, folder / history.INDICES):
        real = path.read_bytes()
        rests = cycle(line.partition(b",")[2] for line in real.splitlines(keepends=True))
        with path.open("wb") as file:
            file.writelines(b'{"step": %d,%b' % (n, next(rests)) for n in range(1, first + 1))
            file.write(real)
    shutil.copytree(
        folder, folder.with_suffix(".copy"), ignore=shutil.ignore_patterns("step[0-9]*", "latest")
    )


def seconds(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - began


def time_commands(config: Path, folder: Path) -> dict[str, float]:
    page = folder.with_suffix(".html")
    times = {
        "diff": seconds("olmo_resume", "diff", folder, folder.with_suffix(".copy")),
        "inspect": seconds("olmo_resume", "inspect", folder),
        "report": seconds("olmo_resume", "report", folder, "--output", page),
        "resume, step and save": seconds(
            "olmo_resume.train", config, f"--save_folder={folder}", "--stop_after=1"
        ),
    }
    if chromium := shutil.which("chromium"):
        times["open the report"] = seconds_to_open(chromium, page)
    return times


def seconds_to_open(chromium: str, report: Path) -> float:
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(
            offline=True
        )
        page.set_default_timeout(300_000)
        began = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-ready]")
        return time.perf_counter() - began


def memory_by_step(config: Path, folder: Path, steps: int) -> dict[int, float]:
    """The trainer's resident MB at each tenth of a run that saves and prunes as it goes."""
    saves = ["--save_interval=100", "--save_num_checkpoints_to_keep=2"]
    job = start(config, folder, 0, f"--stop_at={steps * 11 // 10}", *saves)
    process, resident = psutil.Process(job.processes[0].pid), {}
    for wanted in range(steps // 10, steps + 1, steps // 10):
        while job.running and (history.last_row(folder) or {}).get("step", 0) < wanted:
            time.sleep(0.05)
        if job.running:
            resident[wanted] = process.memory_info().rss / 1e6
    finish(job, folder)
    return resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--checkpoints", type=int, default=1000)
    parser.add_argument("--memory-steps", type=int, default=20_000, help="0 leaves this part out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="long-run-") as scratch:
        tokens, config = Path(scratch, "tokens.npy"), Path(scratch, "config.yaml")
        np.random.default_rng(0).integers(0, 62, 80_000, np.uint16).tofile(tokens)
        config.write_text(yaml.safe_dump(SETTINGS | {"data": {"paths": [str(tokens)]}}))
        small, long = Path(scratch, "small"), Path(scratch, "long")
        make_run(config, small, SMALL_STEPS, 3)
        make_run(config, long, options.rows, options.checkpoints)
        megabytes = (long / history.METRICS).stat().st_size / 1e6
        print(
            f"Median seconds: {SMALL_STEPS} rows and 3 checkpoints, beside {options.rows:,} rows "
            f"({megabytes:,.0f} MB) and {options.checkpoints:,} checkpoints."
        )
        rounds = [
            [time_commands(config, run) for run in (small, long)] for _ in range(options.repeats)
        ]
        print(f"{'':24}{'small':>8}{'long':>8}{'ratio':>8}")
        figures: dict = {"seconds": {}}
        for name in rounds[0][0]:
            a, b = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
            figures["seconds"][name] = {"small": a, "long": b}
            print(f"{name:24}{a:8.2f}{b:8.2f}{b / a:8.2f}", flush=True)
        if options.memory_steps:
            resident = memory_by_step(config, Path(scratch, "memory"), options.memory_steps)
            figures["resident_mb"] = resident
            print("\n".join(f"step {step:>7,}: {mb:7.1f} MB" for step, mb in resident.items()))
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
