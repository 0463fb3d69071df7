"""A run folder gives away no secret, and one from a stranger runs nothing unasked."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import yaml

from olmo_resume import Callback, Sink, UserError, load_config
from olmo_resume.commands.main import main as cli
from olmo_resume.config.consent import code_of, require_consent, typed_in
from tests.data.servers import serving
from tests.runs import Lab, contents

SECRETS = {"WEBHOOK": "https://chat.invalid/hunter2-hook?x=1", "PHRASE": "plain hunter2 words"}


class Notifier(Sink):
    def __init__(self, url, api_key):
        assert url.startswith("https://chat.invalid/hunter2") and api_key.startswith("hunter2")
        self.said = f"{url} refuses {api_key}"

    def start(self, step, last_step):
        logging.getLogger(__name__).warning("%s", self.said)


class Scaling(Callback):
    def __init__(self, phrase):
        assert phrase == SECRETS["PHRASE"]

    def before_update(self, update):
        update.learning_rate /= 2


def test_secrets_stand_in_no_file_and_a_resume_with_new_keys_is_exact(
    tmp_path, monkeypatch, capsys
):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    sink = {"url": "${oc.env:WEBHOOK}", "api_key": "hunter2-typed"}
    lab = Lab(
        tmp_path,
        sinks=[{"name": f"{__name__}.Notifier", "args": sink}],
        callbacks=[{"name": f"{__name__}.Scaling", "args": {"phrase": "${oc.env:PHRASE}"}}],
        max_duration=3,
        save_interval_unsharded=3,
        wandb={"project": "p"},
    )
    output = lab.train("run", "--stop_at=2", ranks=1)
    monkeypatch.setenv("WEBHOOK", "https://chat.invalid/hunter2-new")
    output += lab.resume("run", "--sinks.0.args.api_key=hunter2-new", "--wandb=null", ranks=1)
    assert "*** refuses ***" in output and "hunter2" not in output
    assert lab.events("run", "resume")[0]["exact"]
    assert cli(["export", str(lab / "run"), str(lab / "run/exported")]) == 0
    files = contents(lab / "run")
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if b"hunter2" in files[path] or b"ai2-llm" in files[path]] == []

    replay = ["replay", str(lab / "run"), "--step=3", "--import-code"]
    assert cli(replay) == 0
    monkeypatch.delenv("PHRASE")
    assert cli(replay) == 2
    assert "PHRASE, which is not set" in capsys.readouterr().err


@pytest.fixture
def edited(lab, tmp_path):
    """A copy of a run, whose config.yaml has these settings in `data`."""

    def make(**data):
        folder = shutil.copytree(lab / "reference", tmp_path / "run", symlinks=True)
        settings = yaml.safe_load((folder / "config.yaml").read_text())
        settings["data"] |= data
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        return str(folder)

    return make


@pytest.mark.parametrize(
    "data",
    [
        {"paths": None, "custom_dataset": {"name": "planted.Data"}},
        {"paths": None, "custom_dataset": {"module": "planted", "name": "data.paths"}},
        {"paths": ["${oc.coerce:planted.Data,1}"]},
    ],
)
def test_no_command_imports_what_a_folder_names(edited, tmp_path, monkeypatch, data):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    run = edited(**data)
    assert cli(["replay", run, "--step=1", "--data.num_workers=0"]) == 2
    for command in (["data", "--step=1", "--text"], ["status"], ["inspect"], ["diff", run]):
        cli([command[0], run, *command[1:]])
    assert cli(["verify", f"{run}/config.yaml"]) == 2
    assert not (tmp_path / "ran").exists()


def test_a_runs_config_is_no_consent_when_it_is_named_as_a_file(edited, capsys):
    stored = Path(run := edited(), "config.yaml")
    assert cli(["plan", str(stored)]) == 0
    settings = yaml.safe_load(stored.read_text())
    for change in (
        {"model": settings["model"] | {"custom": {"name": "planted.Model"}}},
        {"run_name": "${oc.env:HOME}"},
    ):
        stored.write_text(yaml.safe_dump(settings | change))
        for command in (["plan"], ["verify"], ["eval", run, "--config"]):
            assert cli([*command, str(stored)]) == 2
            assert "--import-code" in capsys.readouterr().err
    assert cli(["plan", str(stored), "--import-code"]) == 0


def test_a_variable_that_a_folder_names_is_read_only_when_asked(lab, edited, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    with serving() as server:
        server.files = {f"/hunter2/{n}": (lab / f"part-{n}.npy").read_bytes() for n in (0, 1)}
        run = edited(paths=[f"{server.url}/${{oc.env:HF_TOKEN}}/{n}" for n in (0, 1)])
        commands = ["replay", run, "--step=1"], ["data", run, "--step=1", "--text"]
        for command in commands:
            assert cli(command) == 2
            error = capsys.readouterr().err
            assert "HF_TOKEN" in error and "--import-code" in error
        assert server.requests == []
        assert cli([*commands[0], "--import-code", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["identical"] and server.requests


def test_the_packages_own_names_need_no_flag_unless_they_fetch_code(lab):
    def check(name, args="null"):
        model = f"--model.custom={{name: olmo_resume.{name}, args: {args}}}"
        require_consent(load_config(lab.config, [model]), "run", ())

    check("build_transformer")
    check("from_transformers", "{model_type: llama, attn_implementation: eager}")
    with pytest.raises(UserError, match="someone/kernel"):
        check("from_transformers", "{model_type: llama, attn_implementation: someone/kernel}")
    with pytest.raises(UserError, match="load_config"):
        check("load_config")


def test_only_a_name_that_is_typed_as_code_is_consent(lab):
    assert typed_in(["--data.paths=[a.npy]", "--run_name=os.system"]) == set()
    typed = ["--data.paths=null", "--data.custom_dataset={module: a.b, name: C, collate_fn: d}"]
    code = code_of(load_config(lab.config, typed).data)
    assert code == ["a.b.C", "a.b.d"] and typed_in(typed) >= set(code)
