"""Real text, in bf16 with the compiler, recomputation and the fused loss, as a user runs it."""

import signal
import subprocess
import sys
import zipfile

import pytest

from olmo_resume.launch.local import free_port
from olmo_resume.tracking import history
from tests.conftest import ROOT
from tests.deadlines import until
from tests.runs import assert_same_run

pytestmark = pytest.mark.slow

TUNED = ("--precision=amp_bf16", "--fused_loss=true", "--compile={}", "--model.n_layers=1")
TUNED += ("--activation_checkpointing=whole_layer",)
SHORT = ("--max_duration=40", "--save_interval=5", "--try_load_latest_save")


def torchrun(folder, name, ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [
        f"--master-port={free_port()}",
        ROOT / "scripts/train.py",
        ROOT / "configs/tiny.yaml",
    ]
    command += [*TUNED, *SHORT, "--data.paths=${path.glob:tokens/*.npy}", f"--save_folder={name}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def finished(job):
    output = job.communicate(timeout=900)[0]
    assert job.returncode == 0, output
    return output


def compiled_files(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name for name in opened.namelist() if name.startswith("fxgraph/")}


def test_a_killed_run_goes_on_bit_for_bit_on_other_ranks_with_a_warm_or_damaged_cache(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    prepare = ["prepare", *(ROOT / "docs").glob("*.md"), "--tokenizer=bytes", "--output=tokens"]
    subprocess.run(
        [sys.executable, "-m", "olmo_resume", *prepare], cwd=tmp_path, check=True, timeout=600
    )
    straight, killed = torchrun(tmp_path, "straight", 1), torchrun(tmp_path, "moved", 1)
    run = tmp_path / "moved"
    try:
        until(lambda: killed.poll() or (run / "step5/manifest.json").exists(), seconds=900)
    finally:
        killed.send_signal(signal.SIGKILL)  # Its ranks die with it.
        print(killed.communicate(timeout=120)[0])
    finished(straight)
    assert 5 <= history.last_row(run)["step"] < 40

    warm, damaged = (run / f"compile-cache/local-rank-{rank}.zip" for rank in (0, 1))
    cached = warm.read_bytes()
    damaged.write_bytes(cached[:1000] + bytes(1000) + cached[2000:])
    output = finished(torchrun(tmp_path, "moved", 2))
    assert (
        "Resume verified" in output and f"cannot use moved/compile-cache/{damaged.name}" in output
    )
    assert_same_run(tmp_path / "straight", run)
    assert warm.read_bytes() == cached  # Rank 0 compiled nothing.
    assert len(compiled_files(damaged)) == len(compiled_files(warm)) > 0
