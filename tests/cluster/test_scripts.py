"""Lints the shell scripts and Dockerfiles, and runs the images' install steps in a venv."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.conftest import ROOT, unavailable


def tool(name):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return shutil.which(name, path=path) or unavailable(f"needs {name}")


def succeed(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_shellcheck_finds_nothing():
    patterns = ["scripts/slurm/*.sbatch", "docker/*.sh", "tests/cluster/*.sh"]
    succeed(tool("shellcheck"), *(path for pattern in patterns for path in ROOT.glob(pattern)))


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_the_dockerfile_linter_finds_nothing(vendor):
    # The slow checks would ask a registry about the base image.
    options = ["--slow-checks=off", "--fail-level=warning"]
    succeed(tool("tally"), "lint", *options, ROOT / f"docker/{vendor}.Dockerfile")


def carry_out(dockerfile, folder, environment):
    """Do what the instructions say, with `folder` as the image's working directory."""
    wanted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    text = dockerfile.read_text().replace("\\\n", "")
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if instruction == "ARG":
            environment.setdefault(*shlex.split(rest)[0].split("=", 1))
        elif instruction == "ENV":
            environment.update(word.split("=", 1) for word in shlex.split(rest))
        elif instruction == "COPY":
            names = wanted if rest == ". ." else rest.split()[:1]
            succeed("cp", "-a", "--parents", *names, folder, cwd=ROOT)
        elif instruction == "RUN":
            succeed("sh", "-c", rest, cwd=folder, env=environment)


def flash_attn_3_stand_in(folder):
    """The build arguments for a repository of its layout, whose one commit has no kernels."""
    (folder / "hopper").mkdir(parents=True)
    setup = "from setuptools import setup; setup(name='flash_attn_3', version='3', py_modules=[])"
    (folder / "hopper/setup.py").write_text(setup)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message=Stand in"]):
        succeed(*git, *words)
    commit = succeed(*git, "rev-parse", "HEAD").strip()
    return {"FLASH_ATTN_3_REPOSITORY": str(folder), "FLASH_ATTN_3_COMMIT": commit}


@pytest.mark.slow
def test_the_install_steps_work_and_keep_the_bases_torch(tmp_path):
    base, version = tmp_path / "base", metadata.version("torch").partition("+")[0]
    python = base / "bin/python3"
    succeed(sys.executable, "-m", "venv", base)
    succeed(python, "-m", "pip", "install", "--no-compile", f"torch=={version}")
    (record,) = base.glob("lib/*/site-packages/torch-*.dist-info/RECORD")
    installed = record.stat().st_mtime_ns
    # flash-attn's kernels need a CUDA build of torch, so only its Python is installed.
    environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "PIP_COMPILE": "0"}
    environment["PATH"] = f"{base}/bin:{os.environ['PATH']}"
    environment |= flash_attn_3_stand_in(tmp_path / "flash-attention")
    for vendor in ["rocm", "cuda"]:
        (tmp_path / vendor).mkdir()
        carry_out(ROOT / f"docker/{vendor}.Dockerfile", tmp_path / vendor, dict(environment))
        collect = "-m", "pytest", "--collect-only", "-q", "-m", "gpu"
        assert "test_resume.py" in succeed(python, *collect, cwd=tmp_path / vendor)
        succeed(python, "-c", "import torchao, benchmarks.gpu_check.report", cwd=tmp_path / vendor)
    listed = succeed(python, "-m", "pip", "list", "--format=freeze").replace("-", "_")
    assert "flash_attn==2" in listed and "flash_attn_3==3" in listed
    clash = subprocess.run(
        ["bash", ROOT / "docker/install.sh", "--dry-run", f"torch!={version}"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert clash.returncode and "ResolutionImpossible" in clash.stderr
    assert record.stat().st_mtime_ns == installed
    shutil.rmtree(base)
