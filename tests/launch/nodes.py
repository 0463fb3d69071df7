"""Runs the nodes of a `launch` job on loopback, each forked from a process that has the imports."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from olmo_resume.commands.main import main
from olmo_resume.launch.local import LocalJob, free_port
from olmo_resume.runs import history
from tests.deadlines import until
from tests.runs import Lab

SABOTAGED = f"--script={Path(__file__).with_name('sabotaged.py')}"


def sabotaged_lab(folder, callbacks=(), **changes):
    """A lab whose runs meet the faults that `Nodes.plant` leaves."""
    (Path(folder) / "faults").mkdir(parents=True)
    callback = {"name": "tests.launch.faults.Saboteur", "args": {"folder": str(folder)}}
    return Lab(folder, callbacks=[callback, *callbacks], **changes)


def family_of(pid):
    """The process and its descendants."""
    found = [pid]
    for each in found:
        for children in Path(f"/proc/{each}/task").glob("*/children"):
            with suppress(OSError):
                found += map(int, children.read_text().split())
    return found


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Nodes:
    """The first that is started hosts the rendezvous. Leaving the block kills those that run."""

    def __init__(self, lab, run, *words):
        self.lab, self.run, self.words = lab, lab / run, list(map(str, words))
        self.port, self.jobs = free_port(), {}
        self.log = lab / f"{run}-{self.port}.log"
        self.log.touch()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.output())
        for job in self.jobs.values():
            job.wait(0)
        for path in (self.lab / "slow", *(self.lab / "faults").glob("*")):
            path.unlink(missing_ok=True)

    def start(self, *names, words=(), key="the job's key"):
        for name in names:
            arguments = ["launch", f"--rdzv-endpoint=127.0.0.1:{self.port}", str(self.lab.config)]
            arguments += [f"--save_folder={self.run}", *self.words, *words]
            variables = {"OLMO_RESUME_NODE": name, "OLMO_RESUME_JOB_KEY": key}
            self.jobs[name] = LocalJob(
                1, main, arguments, log=self.log, folder=self.lab.folder, environment=variables
            )
            if len(self.jobs) == 1:
                until(lambda: self._is_listening() or not self.host.running, self.output)

    def _is_listening(self):
        return f"0100007F:{self.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()

    @property
    def host(self):
        return next(iter(self.jobs.values()))

    def pid(self, name):
        return self.jobs[name].processes[0].pid

    def signal_all(self, name, number):
        for pid in family_of(self.pid(name)):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def thaw(self, name):
        self.signal_all(name, signal.SIGCONT)

    def plant(self, name, place, action):
        (self.lab / "faults").mkdir(exist_ok=True)
        draft = self.lab / "fault"
        draft.write_text(action)
        return draft.rename(self.lab / "faults" / f"{name}.{place}")

    def output(self):
        return self.log.read_text()

    def events(self, kind):
        found = history.read_events(self.run) if self.run.exists() else []
        return [event for event in found if event["event"] == kind]

    def step(self):
        return ((self.run.exists() and history.last_row(self.run)) or {}).get("step", 0)

    def until(self, condition):
        def met():
            running, value = self.host.running, condition()
            assert value or running, self.output()
            return value

        return until(met, self.output, seconds=200, pause_seconds=0.05)

    def train_on(self, steps=3):
        target = self.step() + steps
        self.until(lambda: self.step() >= target)

    def end(self, *names):
        return [self.jobs[name].wait(200)[0] for name in names]
