import json
import os
import subprocess
import sys

from olmo_resume.commands.main import main
from tests.checkpoint.helpers import fill, flip, go_back, make_store


def test_a_checkpoint_and_a_run_are_described(world, tmp_path, capsys):
    fill(world, tmp_path, [1, 2, 3])
    go_back(make_store(world, tmp_path), 2, "x")
    status = {"state": "stopped", "step": 2, "reason": "asked \x1b[2J"}
    (tmp_path / "status.json").write_text(json.dumps(status))
    assert main(["inspect", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("stopped at step 2", "2 checkpoint", "abandoned/x/step3"))
    assert "\x1b" not in text
    assert main(["inspect", str(tmp_path / "latest")]) == 0
    assert "70,726" in capsys.readouterr().out
    assert main(["inspect", str(tmp_path / "step1"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["step"], found["parameters"], found["damage"]) == (1, 70726, [])
    assert found["tensors"]["model/odd"] == {"shape": [7, 3], "dtype": "bfloat16"}


def test_check_finds_what_a_glance_cannot_and_needs_no_torch(world, tmp_path):
    fill(world, tmp_path, [1, 2])
    flip(tmp_path / "step1/shard-00000.safetensors")
    assert main(["inspect", str(tmp_path)]) == 0
    assert main(["inspect", str(tmp_path / "step2"), "--check"]) == 0
    script = "import sys; sys.modules['torch'] = None\n"
    script += "import olmo_resume.commands.main as m; exit(m.main())"
    command = [sys.executable, "-c", script, "inspect", "--check", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (1, "")
    assert "step1/shard-00000.safetensors fails its checksum" in done.stdout


def test_listing_a_run_reads_only_the_start_of_each_manifest(world, tmp_path, monkeypatch):
    fill(world, tmp_path, [1, 2, 3])
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(read(*args)) or counts[-1])
    assert main(["inspect", str(tmp_path)]) == 0
    assert counts == [1024] * 3


def test_what_is_no_checkpoint_is_a_mistake(tmp_path, capsys):
    (tmp_path / "manifest.json").write_text('{"of": "another program"}')
    for location in (tmp_path, tmp_path / "typo", tmp_path / "manifest.json"):
        assert main(["inspect", str(location)]) == 2
        assert str(location) in capsys.readouterr().err


def test_classic_olmo_checkpoints_are_described_too(golden, capsys):
    assert main(["inspect", "--json", "--check", str(golden / "checkpoints/local")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["step"], found["checked"]) == (15, False)
