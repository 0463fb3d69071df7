"""The dispatcher, and `init`."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from olmo_resume import __version__
from olmo_resume.commands import main as cli
from olmo_resume.commands.plan import command as plan
from olmo_resume.config import load_config
from olmo_resume.config.validate import check_trainable, notices
from olmo_resume.errors import ConfigError, StorageError, TrainingError
from olmo_resume.runs.history import read_rows
from tests.conftest import ROOT


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_has_an_example_that_parses(command, capsys):
    assert cli.main([command, "--help"]) == 0
    assert f"example:\n  olmo-resume {command} " in capsys.readouterr().out
    documented = re.findall(
        rf"^olmo-resume {command} .*", (ROOT / "docs/commands.md").read_text(), re.MULTILINE
    )
    assert documented
    module = cli.command_module(command)
    for line in [*module.EXAMPLE.splitlines(), *documented]:
        assert cli._parse(shlex.split(line, comments=True)[1:])[0] is module


def test_a_wrong_command_or_option_exits_2(capsys):
    assert cli.main(["insepct"]) == 2
    assert "Did you mean inspect?" in capsys.readouterr().err
    assert cli.main([]) == cli.main(["init", "--fast"]) == cli.main(["plan"]) == 2
    assert cli.main(["plan", "missing.yaml"]) == 2


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ConfigError("s3://me:hunter2@bucket/a \x1b[2J"), 2),
        (StorageError("down"), 1),
        (TrainingError("spike"), 3),
        (PermissionError(13, "Permission denied", "/out"), 2),
        (OSError(28, "No space left on device"), 1),
        (KeyboardInterrupt(), 130),
    ],
)
def test_an_error_is_one_safe_line_and_an_exit_code(monkeypatch, capsys, error, code):
    def run(args):
        raise error

    monkeypatch.setattr(plan, "run", run)
    assert cli.main(["plan", "run.yaml"]) == code
    message = capsys.readouterr().err.removesuffix("\n")
    assert message.startswith("error: ") and message.isprintable() and "hunter2" not in message


def test_the_module_runs_and_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "olmo_resume"]
    assert __version__ in subprocess.check_output([*command, "--version"], text=True, timeout=600)
    with subprocess.Popen(
        [*command, "plan", ROOT / "configs/olmo2-1b.yaml"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdout.close()
        assert (process.wait(300), process.stderr.read()) == (141, b"")


def test_init_writes_a_config_and_the_text_it_trains_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["init", "my run"]) == 0
    assert "cd 'my run'" in capsys.readouterr().out
    monkeypatch.chdir("my run")
    config = load_config("tiny.yaml")
    check_trainable(config)
    assert config == load_config(ROOT / "configs/tiny.yaml") and not notices(config)
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in config.data.paths])
    assert len(tokens) > 500_000 and tokens[-1] == tokens.max() == config.model.eos_token_id
    text = tokens[tokens < 256].astype(np.uint8).tobytes().decode()
    assert "Assert statements" in text and "class ArgumentParser" in text
    assert [path.name for path in Path("data").iterdir()] == ["tiny"]


def test_the_starter_learns(tmp_path):
    assert cli.main(["init", str(tmp_path)]) == 0
    command = [sys.executable, "-m", "olmo_resume.train", "tiny.yaml", "--stop_at=20"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    losses = [row["train/CrossEntropyLoss"] for row in read_rows(tmp_path / "runs/tiny")]
    assert len(losses) == 20 and max(losses[-5:]) < 0.65 * losses[0]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/olmo*.yaml")), ids=lambda at: at.stem)
def test_init_writes_any_shipped_config_with_its_bases_and_the_slurm_scripts(tmp_path, path):
    assert cli.main(["init", str(tmp_path), "--config", path.stem]) == 0
    assert load_config(tmp_path / path.name) == load_config(path)
    written, shipped = (
        {script.name: script.read_text() for script in top.glob("scripts/slurm/*")}
        for top in (tmp_path, ROOT)
    )
    assert written == shipped and "train.sbatch" in written


def test_init_says_when_a_base_that_it_keeps_is_not_the_shipped_one(tmp_path, caplog):
    (tmp_path / "olmo2-7b.yaml").write_text("seed: 1")
    assert cli.main(["init", str(tmp_path), "--config=olmo2-1b"]) == 0
    assert "olmo2-7b.yaml, which differs" in caplog.text


def test_init_overwrites_nothing(tmp_path):
    mine = [tmp_path / "data/tiny/notes.txt", tmp_path / "tiny.yaml", tmp_path / "data/tiny/a.npy"]
    mine[0].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    assert cli.main(["init", str(tmp_path)]) == 0
    files = {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == dict.fromkeys(mine, "mine")


def test_the_missing_data_error_names_a_command_that_cures_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError) as caught:
        load_config(ROOT / "configs/tiny.yaml")
    assert cli.main(re.search(r"`olmo-resume (init .*?)`", str(caught.value))[1].split()) == 0
    assert load_config(ROOT / "configs/tiny.yaml").data.paths
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
