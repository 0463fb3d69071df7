"""The package as a stranger gets it: built, installed apart from the checkout, and run."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from olmo_resume.launch.local import free_port
from tests.conftest import ROOT, unavailable


def run(*command, cwd):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, capture_output=True, text=True, check=False, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(tmp_path, source):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        unavailable("needs git and a git checkout")
    environment, work = tmp_path / "environment", tmp_path / "my work"
    venv.create(environment, with_pip=True)
    python, tool = environment / "bin/python", environment / "bin/olmo-resume"
    if source == "wheel":  # With its declared dependencies, and no others.
        run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
        shutil.rmtree(tmp_path / "clone")
        run(python, "-m", "pip", "install", "--no-compile", "torch==2.13.0", cwd=tmp_path)
        run(python, "-m", "pip", "install", "--no-compile", *tmp_path.glob("*.whl"), cwd=tmp_path)
    else:  # Borrows the dependencies, which the other case has shown to be enough.
        run(python, "-m", "pip", "install", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
        (packages,) = environment.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import olmo_resume; print(olmo_resume.__file__)", cwd=tmp_path)
    assert where.startswith(str(environment))

    run(tool, "init", work, cwd=tmp_path)
    torchrun = python, "-m", "torch.distributed.run", f"--master-port={free_port()}"
    train = "-m", "olmo_resume.train", "tiny.yaml", "--try_load_latest_save"
    run(*torchrun, "--nproc-per-node=2", *train, "--stop_at=4", cwd=work)
    assert "Resume verified" in run(python, *train, "--stop_at=8", cwd=work)
    assert json.loads((work / "runs/tiny/status.json").read_text())["step"] == 8
    run(tool, "report", "runs/tiny", "--output", "report.html", cwd=work)
    run(tool, "export", "runs/tiny", "exported", "--format", "hf", cwd=work)
    assert (work / "exported/tokenizer.json").exists()
    if source == "wheel":
        follow_the_study(tool, tmp_path)


def follow_the_study(tool, folder):
    """The commands of that page, as the installed package prints them."""
    page = run(tool, "docs", "studies", cwd=folder)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    path = f"PATH={tool.parent}{os.pathsep}{os.environ['PATH']}"
    output = run("env", path, "bash", "-e", "-c", script, cwd=folder)
    assert len(re.findall(r"^runs/\S+ +finished +40 of 40", output, re.MULTILINE)) == 4
    assert len(re.findall(r"^runs/\S+ +40 +[\d.]+ +[\d.]+$", output, re.MULTILINE)) == 4
    assert re.search(r"^The value of .", output, re.MULTILINE | re.DOTALL)
    report = (folder / "study/study.html").read_text()
    assert "from lr-1e-2 at step 30" in report and "learning_rate</th>" in report

    run(tool, "init", "large", "--config=olmo3-7b", cwd=folder)
    assert "parameters" in run(tool, "plan", "large/olmo3-7b.yaml", "--json", cwd=folder)
    assert (folder / "large/scripts/slurm/train.sbatch").read_text().startswith("#!")
