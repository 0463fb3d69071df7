"""The cluster of cluster.sh, as a fixture."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests import deadlines
from tests.conftest import ROOT, unavailable

SCRIPT = Path(__file__).with_name("cluster.sh")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

until = partial(deadlines.until, seconds=600, pause_seconds=0.3)


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def command(self, host, *words):
        return ["bash", SCRIPT, "run", self.folder, host, *map(str, words)]

    def run(self, *words, **options):
        done = subprocess.run(
            self.command("head", *words), capture_output=True, text=True, timeout=120, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def processes(self, **variables):
        """The cluster's processes that have these values in their environment."""
        holder = int((self.folder / "pid").read_text())
        namespace, found = os.readlink(f"/proc/{holder}/ns/pid_for_children"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                if ours and variables.items() <= process.environ().items():
                    found.append(process)
        assert found, variables
        return found

    def submit(self, folder, script, *arguments, options=(), **variables):
        environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
        environment.update({name: str(value) for name, value in variables.items()})
        words = ["sbatch", "--parsable", *options, ROOT / "scripts/slurm" / script, *arguments]
        return Job(self, folder, self.run(*words, cwd=folder, env=environment).strip())


class Job:
    def __init__(self, cluster, folder, number):
        self.cluster, self.folder, self.number = cluster, folder, number

    def __getitem__(self, name):
        shown = self.cluster.run("scontrol", "show", "job", self.number)
        return re.search(rf"\b{name}=(\S*)", shown)[1]

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob(f"*-{self.number}.log"))

    def update(self, setting):
        self.cluster.run("scontrol", "update", f"JobId={self.number}", setting)

    def until(self, condition):
        def met():
            ended = self["JobState"] in ENDED
            value = condition()
            assert value or not ended, self.log()
            return value

        return until(met, self.log)

    def end(self):
        """Wait for the end, and return the state, the exit code and the number of requeues."""
        until(lambda: self["JobState"] in ENDED, self.log)
        return self["JobState"], int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])


@pytest.fixture(scope="session")
def _cluster():
    tools = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "pgrep"]
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    if missing := [tool for tool in tools if not shutil.which(tool, path=path)]:
        unavailable(f"needs {', '.join(missing)}: apt-get install slurm-wlm munge iproute2 procps")
    if (
        os.geteuid()
        or subprocess.run(["unshare", "--net", "--mount", "true"], timeout=600).returncode
    ):
        unavailable("needs root, with the right to create namespaces")
    # Not under tmp_path: Slurm keeps sockets here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as folder:
        subprocess.run(["bash", SCRIPT, "start", folder], check=True, timeout=600)
        yield Cluster(Path(folder))
        subprocess.run(["bash", SCRIPT, "stop", folder], check=True, timeout=600)


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    if jobs := _cluster.run("squeue", "--noheader", "--format=%i").split():
        _cluster.run("scancel", *jobs)
