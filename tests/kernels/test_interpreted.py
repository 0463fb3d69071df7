"""The Triton kernels run on the CPU, alone and inside the trainer."""

import os
import subprocess
import sys
from functools import partial

import pytest

from olmo_resume.train import main
from tests.conftest import ROOT
from tests.runs import Lab, assert_same_run, exact_rows

FUSED = {"OLMO_RESUME_KERNELS": "fused"}


def test_the_kernels_agree_with_their_twins():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/kernels/cases.py",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def interpreted(argv, broken=None):
    """Train in a new interpreter, as Triton reads its setting when it is imported."""
    plant = ""
    if broken and os.environ["RANK"] == "1":
        plant = (
            f"from olmo_resume.kernels import {broken[0]} as m; m.{broken[1]} = lambda *a: None;"
        )
    program = f"{plant}from olmo_resume.train import run; run()"
    environment = os.environ | FUSED | {"TRITON_INTERPRET": "1"}
    os.execve(sys.executable, [sys.executable, "-c", program, *argv], environment)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    model = {"d_model": 8, "n_layers": 1, "mlp_hidden_size": 8, "max_sequence_length": 4}
    changes = {"precision": "amp_bf16", "fused_loss": True, "global_train_batch_size": 4}
    lab = Lab(tmp_path_factory.mktemp("kernels"), model=model, max_duration=3, **changes)
    lab.train("plain", ranks=1)
    return lab


def kernels_of(lab, name):
    return lab.events(name, "start")[-1]["environment"]["kernels"]


@pytest.mark.slow
def test_a_run_on_fused_kernels_resumes_exactly_on_other_ranks(lab):
    lab.train("fused", ranks=1, work=interpreted)
    assert kernels_of(lab, "fused") == ["adamw_update", "cross_entropy"]
    lab.train("moved", "--stop_at=1", ranks=2, work=interpreted)
    lab.resume("moved", ranks=1, work=interpreted)
    assert_same_run(lab / "fused", lab / "moved")
    assert exact_rows(lab / "fused") != exact_rows(lab / "plain")

    output = lab.train("no Triton", f"--load_path={lab / 'moved/step1'}", ranks=1)
    assert not lab.events("no Triton", "resume")[0]["exact"]
    assert "kernels was ['adamw_update', 'cross_entropy'] and is now []" in output


@pytest.mark.slow
def test_a_resume_keeps_its_recorded_kernels_and_drops_one_that_fails_on_any_rank(lab):
    lab.train("kept", "--stop_at=1", ranks=1)
    work = partial(interpreted, broken=("norms_triton", "largest_exponents"))
    output = lab.resume("kept", ranks=2, work=work)
    (line,) = [line for line in output.splitlines() if "largest_exponents" in line]
    assert "failed on rank 1" in line and "other bits" in line
    assert kernels_of(lab, "kept") == [] and lab.events("kept", "resume")[0]["exact"]
    assert_same_run(lab / "plain", lab / "kept")  # With fused sums, norms and digests.


def test_where_no_kernel_can_run_the_twins_do(lab):
    output = lab.train(
        "twins", ranks=1, work=main, environment=FUSED | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "Not using add_rows" in output
    assert_same_run(lab / "plain", lab / "twins")
    environment = {"OLMO_RESUME_KERNELS": "fast"}
    output = lab.train("typo", ranks=1, exit_code=2, environment=environment)
    assert "Set it to auto, plain or fused" in output
