"""Overrides, interpolations and resolvers."""

from pathlib import Path

import pytest

from olmo_resume.config import CompileConfig


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model.n_layers=3", "--dry_run", "--save_num_checkpoints_to_keep=-1"],
        ["--model.n_layers", "3", "--dry_run", "yes", "--save_num_checkpoints_to_keep", "-1"],
        ["--dry_run", "model.n_layers=3", "save_num_checkpoints_to_keep=-1"],
        ["--", "--model.n-layers=3", "dry-run", "-save-num-checkpoints-to-keep=-1"],
        ["--model={n_layers: 9}", "--model.n_layers=3", "--dry_run=1", *["--seed=6198"] * 2],
    ],
)
def test_every_form_of_override(load, arguments):
    config = load("model: {n_layers: 2, d_model: 48}", *arguments)
    assert config == load("model: {n_layers: 3, d_model: 48}\ndry_run: true")


def test_lists_are_replaced_and_mappings_merge(load):
    text = "data: {paths: [a, b]}\nwandb: {project: p}\nevaluators: [{label: e}]"
    assert load(text, "--data.paths=[c]").data.paths == ["c"]
    assert load(text, "--data.paths=c").data.paths == ["c"]
    assert load(text, "--data.paths=[s3://b/a b.npy,/é]").data.paths == ["s3://b/a b.npy", "/é"]
    assert load(text, "--data.paths.0=c", "--data.paths[1]=d").data.paths == ["c", "d"]
    assert load(text, "--evaluators=[]").evaluators == []
    assert load(text, "--evaluators[0].data.paths=[v]").evaluators[0].data.paths == ["v"]
    assert load(text, "--wandb={name: n}").wandb.project == "p"
    assert load(text, "--wandb=null").wandb is load(text, "--wandb=").wandb is None
    assert load(text, "--compile={}").compile == CompileConfig()
    assert load(text, "--compile.mode=default").compile == CompileConfig(mode="default")
    assert load("{}", "--data.datasets.c4-en=[a]").data.datasets == {"c4-en": ["a"]}


@pytest.mark.parametrize("text", ["runs/a #2", "[draft] run", "a: b", "*", "it's", "a=b", "1e3"])
def test_text_arrives_as_typed(load, text):
    assert load("{}", f"--save_folder={text}").save_folder == text
    assert load("{}", "--save_folder", text).save_folder == text


def test_an_override_changes_one_use_of_an_anchor(load):
    text = "data: &d {paths: [a]}\nevaluators: [{label: e, data: *d}]"
    assert load(text, "--data.paths.0=b").evaluators[0].data.paths == ["a"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--optimiser.learning_rate=1"], "mean optimizer.learning_rate?"),
        (["--load_pth", "x"], "mean load_path?"),
        (["--load_path"], "has no value"),
        (["--load_path", "--dry_run"], "has no value"),
        (["--load_path", "seed=1"], "has no value"),
        (["/some/other.yaml"], "is not an override"),
        (["--seed.x=1"], "no parts"),
        (["--data.paths.1=x"], "no item '1'"),
        (["--data.paths=[a,"], "override --data.paths: not valid YAML"),
        (["--model=null"], "cannot be null"),
        (["--model.n_heads=5"], "override --model.n_heads: model.d_model (768)"),
    ],
)
def test_a_bad_override_is_named(refusal, arguments, expected):
    assert expected in refusal("data: {paths: [a]}", *arguments)


def test_interpolations_see_overrides_and_defaults(load, monkeypatch):
    monkeypatch.setenv("JOB_SEED", "7")
    config = load(
        "run_name: old\n"
        "seed: ${oc.env:JOB_SEED}\n"
        "save_folder: runs/${run_name}/${oc.env:NOT_SET_ANYWHERE,${seed}}\n"
        "eval_interval: ${save_interval}\n"
        "model: {n_kv_heads: '${.n_heads}'}\n"
        "data: {paths: ['${save_folder}/a']}\n"
        "evaluators: [{label: e, data: '${data}'}]",
        "--run_name=1.10",
        "--stop_at=${eval_interval}",
    )
    assert (config.seed, config.stop_at, config.model.n_kv_heads) == (7, 1000, 12)
    assert config.evaluators[0].data.paths == ["runs/1.10/7/a"]


def test_an_interpolation_reaches_into_another(load, refusal):
    text = "data: {paths: [a, b]}\nevaluators: [{label: e, data: '${data}'}]"
    assert load(text, "--run_name=${evaluators[0].data.paths[1]}").run_name == "b"
    assert "Recursive" in refusal("run_name: a${load_path}\nload_path: b${run_name}")


def test_path_resolvers_find_files(load):
    for name in ("b.npy", "a.npy", "0.bin"):
        Path(name).touch()
    config = load(
        "data:\n  paths: ${path.glob:*.npy,*.bin}\n"
        "save_folder: ${path.choose:missing,b.npy,a.npy}\n"
        "load_path: ${path.choose:missing,s3://bucket/run}"
    )
    assert config.data.paths == ["a.npy", "b.npy", "0.bin"]
    assert (config.save_folder, config.load_path) == ("b.npy", "s3://bucket/run")


def test_a_pattern_needs_no_quotes(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / "données (1) 7.npy").touch()
    for pattern in ("~/données (1) [0-9].npy", "'${oc.env:HOME}/données*'"):
        assert load("{}", f"--data.paths=${{path.glob:{pattern}}}").data.paths == [str(file)]


def test_last_checkpoint_is_the_highest_whole_one(load):
    for name, expected in [
        ("step9/config.yaml", "step9"),
        ("step10-unsharded/config.yaml", "step10-unsharded"),
        ("step10/config.yaml", "step10"),
        ("step11/manifest.json", "step11"),
        ("step12/half-written.safetensors", "step11"),
        ("step13-tmp/config.yaml", "step11"),
    ]:
        Path("run", name).parent.mkdir(parents=True)
        Path("run", name).touch()
        assert load("load_path: ${path.last_checkpoint:run}").load_path == f"run/{expected}"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("${path.glob:nothing/*}", "olmo-resume init --data-only"),
        ("${path.choose:a,b}", "none of 'a', 'b' exists"),
        ("${path.last_checkpoint:nowhere}", "no checkpoint"),
        ("${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("${run_nam}", "run_nam"),
        ("${no.such:resolver}", "no.such"),
        ("${unclosed", "cannot be resolved"),
        ("${load_path}", "Recursive"),
    ],
)
def test_a_resolver_fails_by_name_unless_it_is_replaced(load, refusal, value, expected):
    text = f"run_name: ${{load_path}}\nload_path: {value}"
    message = refusal(text)
    assert message.startswith("run.yaml, line 2: load_path") and expected in message
    assert load(text, "--load_path=here").run_name == "here"
    assert load(f"load_path: {value}", unneeded=["load_path"]).load_path == value
