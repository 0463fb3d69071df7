"""The commands, on a fork's own code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import olmo_resume
from olmo_resume.commands.main import main as cli
from olmo_resume.commands.verify.runs import verify
from olmo_resume.config.consent import datasets_of_evaluators, require_consent
from olmo_resume.errors import StorageError
from tests.forks.jobs import HERE, TRANSFORMERS, bigram, flags, run_all
from tests.forks.models import Own
from tests.runs import Lab, saved_bytes, write_tokens


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    held = write_tokens(folder / "held.npy", 4, seed=9)
    settings = {"max_duration": 4, "evaluators": [{"label": "held", "data": {"paths": [held]}}]}
    lab = Lab(folder, model={"custom": {"name": f"{HERE}.Own"}}, **settings)
    lab.train("run", ranks=1)
    return lab


def json_of(capsys, *arguments):
    assert cli([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_replay_and_eval_run_its_code_only_when_asked(lab, capsys):
    commands = ["replay", lab / "run", "--step=3"], ["eval", lab / "run"]
    for command in commands:
        assert cli(list(map(str, command))) == 2
        assert f"{HERE}.Own" in (error := capsys.readouterr().err) and "--import-code" in error
    assert json_of(capsys, *commands[0], "--import-code")["identical"]
    score = "eval/held/CrossEntropyLoss"
    for consent in ("--import-code", f"--config={lab.config}"):
        assert json_of(capsys, *commands[1], consent)[score] == lab.rows("run")[-1][score]


def test_eval_imports_no_dataset_that_only_the_checkpoint_names(lab):
    config = olmo_resume.load_config(
        lab.config, ["--evaluators.0.data={paths: null, custom_dataset: {name: their.Data}}"]
    )
    with pytest.raises(olmo_resume.UserError, match=r"names their\.Data"):
        require_consent(config, "run", {f"{HERE}.Own"}, datasets_of_evaluators(config))


def test_export_and_diff_need_none_of_its_code(lab, tmp_path, capsys, monkeypatch):
    model = Own(olmo_resume.load_config(lab.config))
    monkeypatch.delattr(f"{HERE}.Own")
    assert json_of(capsys, "diff", lab / "run", shutil.copytree(lab / "run", tmp_path / "copy"))
    assert cli(["export", str(lab / "run"), str(tmp_path / "weights")]) == 0
    missing, unexpected = model.load_state_dict(
        load_file(tmp_path / "weights/model.safetensors"), strict=False
    )
    assert (missing, unexpected) == (["head.weight"], [])  # It is tied to the embedding.
    assert (
        model.head.weight.detach().numpy().tobytes()
        == (saved_bytes(lab / "run")["model/embedding.weight"])
    )
    for kind in ("hf", "olmo"):
        assert cli(["export", str(lab / "run"), str(tmp_path / kind), f"--format={kind}"]) == 2
        assert "--format safetensors" in capsys.readouterr().err


def test_eval_on_load_scores_weights_alone(lab):
    assert cli(["average", str(lab / "run"), "--output", str(lab / "weights")]) == 0
    options = f"--load_path={lab / 'weights'}", "--eval_on_load", "--stop_after=0"
    assert "eval/held/CrossEntropyLoss" in lab.train("scored", *options, ranks=1)


def test_plan_counts_the_fork(lab, capsys):
    model = Own(olmo_resume.load_config(lab.config))
    found = json_of(capsys, "plan", lab.config, "--ranks=2")
    assert found["parameters"] == sum(each.numel() for each in model.parameters())
    assert found["per_rank"]["peak_bytes"] > found["per_rank"]["weight_bytes"]
    routed = "--model.custom.name=examples.new_block.build_model"
    found = json_of(capsys, "plan", lab.config, routed, "--ranks=2")
    assert "peak_bytes" not in found["per_rank"] and "depend on values" in found["notes"][-1]
    found = json_of(capsys, "plan", lab.config, "--optimizer.name=muon")
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    values = sum(p.numel() * (2 if p.ndim < 2 or "embedding" in n else 1) for n, p in trained)
    assert found["memory"]["optimizer_bytes"] == 4 * values


FORGETFUL = "--callbacks=[{name: tests.forks.callbacks.Forgetful}]"
INEXACT = {
    "counter": (flags("unused", bigram("late counter")), "hidden state", "model.calls"),
    "callback": ([FORGETFUL], "hidden state", "Forgetful.total"),
}


@pytest.mark.parametrize(
    "name", ["counter", *(pytest.param(n, marks=pytest.mark.slow) for n in list(INEXACT)[1:])]
)
def test_verify_names_the_step_and_the_cause(lab, name):
    overrides, cause, place = INEXACT[name]
    report = verify(lab.config, [*overrides, "--distributed_strategy=single"], steps=4)
    assert not report["passed"] and report["cause"] == cause and place in report["detail"]
    assert report["first_difference"] - report["trials"][0]["resumed_from"][0] in (0, 1)


@pytest.mark.slow
def test_verify_names_a_hook_that_counts_an_idle_ranks_blank(lab):
    hook = "--callbacks=[{name: tests.forks.callbacks.CountingByHand}]"
    report = verify(
        lab.config, ["--model.custom=null", hook, "--global_train_batch_size=6"], steps=4
    )
    assert [trial["passed"] for trial in report["trials"][:3]] == [True, True, False]
    assert "CountingByHand.pending, which a forward pass changes" in report["detail"]
    assert "add_count" in report["detail"]


@pytest.mark.slow
def test_verify_passes_a_sound_fork(lab):
    assert verify(lab.config, ["--callbacks=[{name: tests.forks.callbacks.Walk}]"], steps=4)[
        "passed"
    ]


@pytest.mark.slow
def test_a_hub_that_cannot_be_reached_is_an_outage_and_no_mistake(lab, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="Cannot fetch some/model"):
        olmo_resume.from_transformers(olmo_resume.load_config(lab.config), name="some/model")


@pytest.mark.slow
def test_a_model_of_transformers_is_exported_for_it_and_trained_on_by_name(tmp_path):
    from transformers import AutoModelForCausalLM

    sizes = {"vocab_size": 258, "embedding_size": 258, "eos_token_id": 256, "pad_token_id": 257}
    lab = Lab(tmp_path, model=sizes, max_duration=2)
    run_all(lab, [flags("first", TRANSFORMERS["mixtral"])])
    assert cli(["export", str(lab / "first"), str(lab / "hf"), "--format=hf"]) == 0
    trained, loaded = saved_bytes(lab / "first"), AutoModelForCausalLM.from_pretrained(lab / "hf")
    for name, weight in loaded.named_parameters():
        assert weight.dtype == torch.float32
        assert weight.detach().numpy().tobytes() == trained[f"model/{name}"], name

    def by_name(**args):
        return {"name": "olmo_resume.from_transformers", "args": {"name": "hf", **args}}

    jobs = flags("second", by_name(pretrained=True)), flags("typo", by_name(hiden_size=8))
    assert "no setting hiden_size" in run_all(lab, jobs)
    for name, values in saved_bytes(lab / "second/step0").items():
        assert not name.startswith("model/") or values == trained[name]
