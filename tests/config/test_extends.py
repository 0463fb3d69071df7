"""A config that starts from others."""

from pathlib import Path

import pytest

from olmo_resume.commands.main import main
from olmo_resume.config import config_to_yaml, load_config
from olmo_resume.config.consent import read_run_config
from olmo_resume.errors import ConfigError

BASE = """\
run_name: base
save_folder: runs/${run_name}
model: {d_model: 64, n_heads: 4}
optimizer: {learning_rate: 1e-3, betas: [0.8, 0.9]}
compile: {mode: default}
fsdp: {precision: mixed}
data: {paths: [a.npy, b.npy]}
"""


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        return name

    write("base.yaml", BASE)
    return write


@pytest.mark.parametrize(
    "changes",
    [
        ["run_name: 1.10", "optimizer: {learning_rate: 3e-4}"],
        ["data: {paths: [c.npy]}", "compile: null"],
        ["compile: {}", "model: {}", "wandb: {project: p}"],
        ["fsdp: null", "fsdp: {wrapping_strategy: by_block}"],
    ],
)
def test_files_are_merged_as_overrides_are(write, changes):
    last = "../base.yaml"
    for number, change in enumerate(changes):
        last = Path(write(f"sweep/{number}.yaml", f"extends: {last}\n{change}")).name
    overrides = [f"--{change.replace(': ', '=', 1)}" for change in changes]
    assert load_config(f"sweep/{last}") == load_config("base.yaml", overrides)


def test_later_files_win_and_a_shared_base_undoes_nothing(write, load):
    write("a.yaml", "extends: base.yaml\nseed: 1\noptimizer: {learning_rate: 0.5}")
    write("b.yaml", "extends: base.yaml\nseed: 2\nrun_name: b")
    config = load("extends: [a.yaml, b.yaml]")
    assert (config.seed, config.optimizer.learning_rate, config.save_folder) == (2, 0.5, "runs/b")
    assert load("extends: [b.yaml, a.yaml]").seed == 1
    assert load("extends: [a.yaml, base.yaml]").optimizer.learning_rate == 1e-3
    assert load("extends: [a.yaml, b.yaml]\nseed: 3", "--run_name=c").save_folder == "runs/c"


def test_a_link_finds_the_bases_of_the_file_that_it_leads_to(write):
    write("deep/sweep/a.yaml", "extends: ../../base.yaml")
    Path("link.yaml").symlink_to("deep/sweep/a.yaml")
    Path("folder").symlink_to("deep/sweep")
    assert load_config("link.yaml") == load_config("folder/a.yaml") == load_config("base.yaml")


@pytest.mark.parametrize(
    ("base", "own", "message"),
    [
        ("\nmodel: {d_modle: 1}", "model: {n_heads: 4}", "b.yaml, line 2: model.d_modle is not"),
        ("seed: 1", "seed: x", "run.yaml, line 2: seed must be"),
        ("data:\n  paths:\n  - a\n  - ${no}", "data: {seed: 1}", "b.yaml, line 4: data.paths[1]"),
        ("model: {d_model: 65}", "model: {n_heads: 4}", "b.yaml, line 1 and run.yaml, line 2: "),
        ("wandb: ${x}", "wandb: {name: a}", "run.yaml, line 2: wandb is a mapping, and cannot"),
        ("extends: run.yaml", "", "cycle: run.yaml extends b.yaml extends run.yaml."),
        ("extends: [base.yaml, ./b.yaml]", "", "b.yaml, line 1: extends[1] makes a cycle"),
        ("extends: gone.yaml", "", "b.yaml, line 1: extends names 'gone.yaml', but there is no"),
        ("extends: {a: b}", "", "extends must be a file's path, or a list of them"),
        ("extends: ${oc.env:HOME}/a.yaml", "", "takes no interpolation"),
        ("model: {extends: base.yaml}", "", "Write `extends` at the top level"),
        ("extend: base.yaml", "", "Did you mean extends?"),
        (f"extends: [{'base.yaml, ' * 200}]", "", "leads to over 100 files"),
    ],
    ids=range(13),
)
def test_an_error_names_the_file_that_holds_the_key(write, refusal, base, own, message):
    write("b.yaml", base)
    assert message in refusal(f"extends: b.yaml\n{own}")


def test_a_stored_config_is_whole_and_can_be_extended(write, load):
    config = load("extends: base.yaml\nseed: 3")
    write("run/config.yaml", config_to_yaml(config))
    write("run/status.json", "{}")
    Path("base.yaml").unlink()
    assert load("extends: run/config.yaml") == config
    accepting = load("extends: run/config.yaml\ncheckpoint: {on_mismatch: warn}")
    assert accepting.checkpoint.on_mismatch == "warn"


def test_a_stored_config_reads_no_other_file_and_no_variable(write, capsys):
    write("run/status.json", "{}")
    write("run/config.yaml", "extends: ../base.yaml")
    write("mine.yaml", "extends: run/config.yaml")
    for read in (lambda: load_config("mine.yaml"), lambda: read_run_config(Path("run"))):
        with pytest.raises(ConfigError, match=r"run/config\.yaml.*extends"):
            read()
    for text in ("run_name: ${oc.env:HOME}", "model: {custom: {name: their.Model}}"):
        write("run/config.yaml", text)
        assert main(["plan", "mine.yaml"]) == 2
        assert "--import-code" in capsys.readouterr().err
