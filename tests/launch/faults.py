"""Meets the faults which a test has planted as files, each one once."""

import os
import signal
import threading
import time
from pathlib import Path

from olmo_resume import Callback
from olmo_resume.launch import attempt
from olmo_resume.launch.left_out import node_name


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Saboteur(Callback):
    """Meets the faults of `stepN`. Each step is slow for as long as the file `slow` exists."""

    changes_training = False

    def __init__(self, folder):
        self.folder = Path(folder)

    def before_step(self, number):
        meet(self.folder, f"step{number}")
        if (self.folder / "slow").exists():
            time.sleep(0.1)


def meet(folder, place):
    """The file `faults/NODE.PLACE` holds what the first rank of that node to get there does, and
    perhaps after how many seconds."""
    path = folder / "faults" / f"{node_name()}.{place}"
    if attempt.current() is None:
        return
    try:
        action, _, delay = path.read_text().partition(" ")
        path.unlink()
    except FileNotFoundError:
        return
    if delay:
        threading.Timer(float(delay), act, [action]).start()
    else:
        act(action)


def act(action):
    server = os.getppid()
    agent = parent_of(server)
    if action == "raise":
        raise RuntimeError("a planted error")
    if action == "hang":
        time.sleep(600)
    victims, number = {
        "kill": ([os.getpid()], signal.SIGKILL),
        "freeze": ([os.getpid()], signal.SIGSTOP),
        "kill-node": ([agent, server, os.getpid()], signal.SIGKILL),
        "freeze-node": ([agent, server, os.getpid()], signal.SIGSTOP),
    }[action]
    for pid in victims:
        os.kill(pid, number)
