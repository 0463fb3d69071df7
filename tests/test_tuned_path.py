"""Real text on the tuned path, as a user runs it: bf16 or fp8, the compiler, recomputation, the
fused loss, windows and documents."""

import json
import signal
import subprocess
import sys
import zipfile

import pytest

from olmo_resume.launch.local import free_port
from olmo_resume.runs import history
from tests.conftest import ROOT
from tests.deadlines import until
from tests.runs import assert_same_run

pytestmark = pytest.mark.slow

TUNED = ("--precision=amp_bf16", "--fused_loss=true", "--compile={}", "--model.n_layers=1")
TUNED += ("--activation_checkpointing=whole_layer", "--model.flash_attention=true")
TUNED += ("--model.sliding_windows=[24]", "--data.generate_doc_lengths=true")
TUNED += ("--model.attention_dropout=0",)  # A CPU's flash kernel has none. The other two stay on.
SHORT = ("--max_duration=40", "--save_interval=5", "--try_load_latest_save")


def torchrun(folder, name, ranks, *overrides):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [
        f"--master-port={free_port()}",
        ROOT / "scripts/train.py",
        ROOT / "configs/tiny.yaml",
    ]
    command += [*TUNED, *SHORT, "--data.paths=${path.glob:tokens/*.npy}", f"--save_folder={name}"]
    command += overrides
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def finished(job):
    output = job.communicate(timeout=900)[0]
    assert job.returncode == 0, output
    return output


def compiled_files(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name for name in opened.namelist() if name.startswith("fxgraph/")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the manual, with each line as a document."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pages = sorted((ROOT / "docs").glob("*.md"))
    lines = [line for page in pages for line in page.read_text().splitlines() if line.strip()]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in lines))
    prepare = ["prepare", "text.jsonl", "--tokenizer=bytes", "--output=tokens"]
    subprocess.run(
        [sys.executable, "-m", "olmo_resume", *prepare], cwd=tmp_path, check=True, timeout=600
    )
    return tmp_path


def train_one_and_kill_another(folder, *overrides):
    straight, killed = (torchrun(folder, name, 1, *overrides) for name in ("straight", "moved"))
    run = folder / "moved"
    try:
        until(lambda: killed.poll() or (run / "step5/manifest.json").exists(), seconds=900)
    finally:
        killed.send_signal(signal.SIGKILL)  # Its ranks die with it.
        print(killed.communicate(timeout=120)[0])
    finished(straight)
    assert 5 <= history.last_row(run)["step"] < 40
    start = next(event for event in history.read_events(run) if event["event"] == "start")
    assert start["environment"]["attention"] == "torch-varlen"
    assert history.last_row(run)["data/mean_document_length"] < 64
    return run


def test_a_killed_run_in_fp8_goes_on_bit_for_bit_on_other_ranks(folder):
    pytest.importorskip("torchao")
    run = train_one_and_kill_another(folder, "--float8.recipe=tensorwise")
    assert "Resume verified" in finished(torchrun(folder, "moved", 2, "--float8.recipe=tensorwise"))
    assert_same_run(folder / "straight", run)


def test_a_killed_run_goes_on_bit_for_bit_on_other_ranks_with_a_warm_or_damaged_cache(folder):
    run = train_one_and_kill_another(folder)
    warm, damaged = (run / f"compile-cache/local-rank-{rank}.zip" for rank in (0, 1))
    cached = warm.read_bytes()
    damaged.write_bytes(cached[:1000] + bytes(1000) + cached[2000:])
    output = finished(torchrun(folder, "moved", 2))
    assert (
        "Resume verified" in output and f"cannot use moved/compile-cache/{damaged.name}" in output
    )
    assert_same_run(folder / "straight", run)
    assert warm.read_bytes() == cached  # Rank 0 compiled nothing.
    assert len(compiled_files(damaged)) == len(compiled_files(warm)) > 0
