"""Kills a job at a chosen step."""

import signal
from functools import partial

from tests.trainer import faults


def kill(lab, name, step, *overrides, ranks=2):
    work = partial(faults.killed_after, step)
    options = {"ranks": ranks, "work": work, "exit_code": -signal.SIGKILL}
    return lab.resume(name, *overrides, **options)
