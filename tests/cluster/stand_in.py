"""Plays the trainer's part for train.sbatch. The "config" lists what each attempt does."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from olmo_resume.launch.attempt import report_began
from olmo_resume.launch.launcher import note_checkpoint, tell_launcher
from olmo_resume.launch.stopping import StopWatcher
from tests.deadlines import until


def write_status(state, **fields):
    tell_launcher(state, int(step), 'a "step": 99', **fields)


if __name__ == "__main__":
    watcher = StopWatcher()
    attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    action, step = sys.argv[1].split(",")[attempt].split("@")
    watcher.configure(SimpleNamespace(time_limit=None), Path.cwd(), 0)
    report_began(int(step))
    write_status("running")
    expects = os.environ.get("OLMO_RESUME_EXPECT_CHECKPOINT", "0")
    os.write(1, f"attempt {attempt} expects a checkpoint: {expects}\n".encode())
    if action == "wait":
        note_checkpoint(int(step))
    Path(f"attempt{attempt}.rank{os.environ['RANK']}").write_text(json.dumps(sys.argv[2:]))
    if action == "crash":
        os.kill(os.getpid(), 9)
    elif action == "refuse":
        write_status("failed", exit_code=2)
        sys.exit(2)
    elif action == "wait":
        request = until(watcher.request, seconds=600, pause_seconds=0.1)
        time.sleep(3)  # The save, during which more signals may come.
        write_status(request.state)
        os.write(1, f"saved: {request.reason}\n".encode())  # One write: ranks share the log.
    else:
        write_status(action)
