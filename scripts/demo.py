"""Trains twice on Python's own documentation: once straight, and once killed and moved."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from olmo_resume.commands.diff.compare import diff_runs
from olmo_resume.commands.init.starter import write_sample_data
from olmo_resume.launch.local import free_port
from olmo_resume.runs import history

ROOT = Path(__file__).resolve().parent.parent
STRAIGHT, KILLED = Path("runs/demo/straight"), Path("runs/demo/killed")
KILL_AFTER_STEP = 25
LOSS = "train/CrossEntropyLoss"

console = Console(markup=False, highlight=False)


def start(ranks: int, *overrides: str) -> subprocess.Popen[bytes]:
    command = [f"--nproc-per-node={ranks}", "scripts/train.py", "configs/tiny.yaml", *overrides]
    console.print("$ torchrun", *command, style="bold", soft_wrap=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    # On the CPU, so that three ranks need no three GPUs.
    quiet = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    arguments = [*launcher, *command, "--console_log_interval=10"]
    return subprocess.Popen(arguments, env=os.environ | quiet)


def finish(job: subprocess.Popen[bytes]) -> None:
    if job.wait():
        sys.exit("The trainer failed; its message is above.")


def kill_midway(job: subprocess.Popen[bytes]) -> int:
    while (step := (history.last_row(KILLED) or {"step": 0})["step"]) < KILL_AFTER_STEP:
        if job.poll() is not None:
            sys.exit("The trainer ended before it could be killed.")
        time.sleep(0.005)
    job.kill()  # Its ranks die with it, by the same signal.
    job.wait()
    return step


def show(killed_at: int) -> None:
    resumed_at = next(e["step"] for e in history.read_events(KILLED) if e["event"] == "resume")
    table = Table("step", "never stopped", "killed, resumed", "weights and Adam", "ranks")
    for a, b in zip(history.read_rows(STRAIGHT), history.read_rows(KILLED), strict=True):
        if (step := a["step"]) == 1 or step % 10 == 0 or resumed_at < step <= killed_at + 1:
            same = "same bits" if a["state/digest"] == b["state/digest"] else "DIFFERENT"
            ranks = "2" if step <= resumed_at else "3"
            table.add_row(str(step), repr(a[LOSS]), repr(b[LOSS]), same, ranks)
    console.print("\nCross-entropy, as logged:", table)


def main() -> int:
    os.chdir(ROOT)
    shutil.rmtree(STRAIGHT.parent, ignore_errors=True)
    write_sample_data(Path())
    console.rule("1. A run that is never stopped")
    finish(start(2, f"--save_folder={STRAIGHT}"))
    console.rule("2. The same run, killed between two saves")
    killed_at = kill_midway(start(2, f"--save_folder={KILLED}"))
    console.print(f"\nSIGKILL after step {killed_at}.", style="bold red")
    console.rule("3. Resumed, on three ranks")
    finish(start(3, f"--save_folder={KILLED}", f"--load_path={KILLED}"))
    show(killed_at)
    if not diff_runs(STRAIGHT, KILLED)["identical"]:
        console.print(f"The runs differ. See: olmo-resume diff {STRAIGHT} {KILLED}")
        return 1
    console.print("Every step of the two runs is identical, bit for bit.", style="bold green")
    return 0


if __name__ == "__main__":
    sys.exit(main())
