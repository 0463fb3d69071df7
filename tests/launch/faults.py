"""A callback that meets the faults which a test has planted as files, each one once."""

import os
import signal
import time
from pathlib import Path

from olmo_resume import Callback
from olmo_resume.launch import attempt
from olmo_resume.launch.left_out import node_name


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Saboteur(Callback):
    """The file `faults/NODE.PLACE` holds what the first rank of that node to get there does.

    Each step is slow for as long as the file `slow` exists.
    """

    changes_training = False

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_model(self, model):
        self.meet("build")

    def on_start(self, number):
        self.meet("start")

    def before_step(self, number):
        self.meet(f"step{number}")
        self.meet("step")
        if (self.folder / "slow").exists():
            time.sleep(0.1)

    def before_save(self, number):
        self.meet("save")

    def meet(self, place):
        path = self.folder / "faults" / f"{node_name()}.{place}"
        if attempt.current() is None or not path.exists():
            return
        try:
            action, _, delay = path.read_text().partition(" ")
            path.unlink()
        except FileNotFoundError:
            return
        if delay:
            signal.signal(signal.SIGALRM, lambda *_: act(action))
            signal.setitimer(signal.ITIMER_REAL, float(delay))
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
