"""What cannot be followed is refused by name, and nothing in a checkpoint runs."""

import os
import pickle
import shutil

import pytest
import torch

from olmo_resume.commands.main import main
from olmo_resume.config import load_config
from olmo_resume.runs import history
from tests.olmo_core_runs.support import edited, imported, train_each

MIXER, OPTIM = "model.block.sequence_mixer", "train_module.optim"
OVERRIDE = {"_CLASS_": "olmo_core.optim.config.OptimGroupOverride"}
PADDED = {"dataset._CLASS_": "olmo_core.data.numpy_dataset.NumpyPaddedFSLDatasetConfig"}
GROWING = {
    "_CLASS_": "olmo_core.train.callbacks.batch_size_scheduler.BatchSizeSchedulerCallback",
    "batch_sizes": [256, 512],
    "schedule": [{"value": 0, "unit": "steps"}, {"value": 20, "unit": "steps"}],
}


@pytest.fixture
def checkpoint(core_runs):
    return core_runs / "olmo3/step12"


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(location, *flags):
        assert main(["import", str(location), "--output", str(tmp_path / "no.yaml"), *flags]) == 2
        assert not (tmp_path / "no.yaml").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "key, value",
    [
        ("model.name", "normalized"),
        ("model.embed_scale", 4.0),
        ("model.block.name", "peri_norm"),
        ("model.block.attention_residual_alpha", 0.5),
        ("model.block.feed_forward_moe", {"_CLASS_": "olmo_core.nn.moe.moe.MoEConfig"}),
        ("model.block.feed_forward.activation", "gelu_tanh"),
        ("model.lm_head.bias", True),
        (f"{MIXER}.attention_sinks", True),
        (f"{MIXER}.qk_norm_per_head_gains", True),
        (f"{MIXER}.gate", {"_CLASS_": "olmo_core.nn.attention.GateConfig"}),
        (f"{MIXER}.rope.partial_rotary_factor", 0.5),
        (f"{MIXER}.rope.no_global_rope", True),
        (f"{MIXER}.rope.name", "complex"),
        (f"{MIXER}.qk_norm.eps", 1e-3),
        (f"{MIXER}.from_a_later_release", 1),
    ],
)
def test_another_architecture_is_refused_by_name(checkpoint, tmp_path, refusal, key, value):
    copy = edited(checkpoint, tmp_path / "copy", {key: value})
    assert key.rpartition(".")[2] in refusal(copy, "--weights-only")


@pytest.mark.parametrize(
    "key, value",
    [
        ("model.freeze_params", ["embeddings.*"]),
        ("model.block.dropout", 0.1),
        ("model.dtype", "bfloat16"),
        (f"{OPTIM}.dtype", "bfloat16"),
        (OPTIM, {"_CLASS_": "olmo_core.optim.muon.MuonConfig"}),
        (f"{OPTIM}.group_overrides", [OVERRIDE | {"params": ["*.w_q.*"], "opts": {"lr": 1e-4}}]),
        (f"{OPTIM}.group_overrides", [OVERRIDE | {"params": ["*"], "opts": {"amsgrad": True}}]),
        ("train_module.scheduler", {"_CLASS_": "my_fork.Sawtooth"}),
        ("train_module.float8_config", {"ao_recipe": "rowwise_with_gw_hp"}),
        ("train_module.float8_config", {"ao_mx": {"block_size": 32}}),
        ("train_module.autocast_precision", "float16"),
        ("train_module.from_a_later_release", 1),
        ("trainer.steps_to_skip", [{"start": 13, "stop": 14}]),
        ("trainer.callbacks.mine", {"_CLASS_": "my_fork.WandBCallback"}),
        ("trainer.callbacks.batch", GROWING),
    ],
)
def test_a_setting_is_left_out_only_at_the_users_word(checkpoint, tmp_path, refusal, key, value):
    copy = edited(checkpoint, tmp_path / "copy", {key: value})
    assert f"--ignore {key} to" in refusal(copy)
    assert key in imported(copy, tmp_path / "run.yaml", ignored=[key]).read_text()


def test_other_data_gives_the_weights_alone(checkpoint, core_runs, tmp_path, refusal):
    copy = edited(checkpoint, tmp_path / "copy", PADDED)
    said = refusal(copy)
    assert "dataset is a NumpyPaddedFSLDatasetConfig" in said and "--weights-only" in said
    assert "--ignore dataset names no" in refusal(copy, "--ignore", "dataset")
    data = f"--data.paths=[{core_runs}/olmo3_yarn/data/part-0.npy]"
    alone = imported(copy, tmp_path / "alone.yaml", data, "--max_duration=2", weights_only=True)

    # A config that goes round the import is refused too.
    by_hand = imported(checkpoint, tmp_path / "by-hand.yaml", f"--load_path={copy}")
    assert "NumpyPaddedFSLDatasetConfig" in train_each([alone, by_hand], exit_code=2)
    rows = history.read_rows(tmp_path / "alone")
    assert [(row["step"], row["optim/updates"]) for row in rows] == [(1, 1), (2, 2)]
    assert not (tmp_path / "by-hand/metrics.jsonl").exists()


@pytest.mark.parametrize(
    "name",
    ["model_and_optim/__1_0.distcp", "model_and_optim/.metadata", "train/rank0.pt", "config.json"],
)
def test_a_missing_file_is_named(checkpoint, tmp_path, refusal, name):
    (edited(checkpoint, tmp_path / "copy", {}) / name).unlink()
    assert name in refusal(tmp_path / "copy")


def test_weights_that_the_config_does_not_describe_are_named(checkpoint, tmp_path, refusal):
    assert "blocks.2." in refusal(edited(checkpoint, tmp_path / "a", {"model.n_layers": 2}))
    wider = {"model.block.feed_forward.hidden_size": 24}
    assert "w3.weight is (20, 24)" in refusal(edited(checkpoint, tmp_path / "b", wider))


def test_a_converted_model_starts_a_new_run(checkpoint, tmp_path):
    absent = dict.fromkeys(["trainer", "train_module", "data_loader", "dataset._CLASS_"])
    copy = edited(checkpoint, tmp_path / "copy", absent)
    shutil.rmtree(copy / "train")
    (copy / ".metadata.json").unlink()
    config = load_config(imported(copy, tmp_path / "run.yaml"))
    assert config.reset_trainer_state and config.model.sliding_windows == [8, 8, -1]


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_class_name_or_pickle_runs_code(checkpoint, tmp_path, refusal, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"import os\nos.mkdir({str(ran)!r})\n")
    monkeypatch.syspath_prepend(tmp_path)
    for number, key in enumerate([f"{MIXER}.rope", "dataset.tokenizer", OPTIM, "train_module"]):
        copy = edited(checkpoint, tmp_path / str(number), {f"{key}._CLASS_": "planted.RoPEConfig"})
        assert "planted.RoPEConfig" in refusal(copy)
    # Every training script has a class of its own at the top.
    own = edited(checkpoint, tmp_path / "own", {"_CLASS_": "planted.ExperimentConfig"})
    imported(own, tmp_path / "own.yaml")
    torch.save({"callbacks": Touch(ran)}, own / "train/rank0.pt")
    assert "rank0.pt: its pickle calls" in refusal(own)
    (own / "model_and_optim/.metadata").write_bytes(pickle.dumps(Touch(ran)))
    assert ".metadata: its pickle calls" in refusal(own)
    assert not ran.exists()
