"""Configs as real runs have them, and checkpoints that are read with no training."""

import itertools
import json
from pathlib import Path

import pytest
import tokenizers
import torch
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.float8 import AOFloat8LinearConfig, Float8Config
from olmo_core.nn.rope import ABFRoPEScalingConfig, YaRNRoPEScalingConfig
from olmo_core.nn.transformer import TransformerConfig

from olmo_resume.commands.export.writing import export
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.layers import tensor_parts
from olmo_resume.compat.olmo_core import data, float8, model, trainer
from olmo_resume.compat.olmo_core.configs import Findings
from olmo_resume.config import config_from_dict, load_config
from olmo_resume.errors import UserError
from olmo_resume.model.rotary import frequencies
from olmo_resume.progress import Progress
from olmo_resume.storage import remote
from tests.olmo_core_runs.support import edited, imported
from tests.s3 import s3, use_environment  # noqa: F401

OLMO3 = TransformerConfig.olmo3_7B(100352, n_layers=4, attn_backend="torch")
FUSED = TransformerConfig.llama3_1B(128256, n_layers=2)
FUSED.block.sequence_mixer.name = "fused_v2"


@pytest.mark.parametrize(
    "theirs, expected",
    [
        (TransformerConfig.olmo2_1B_v2(100352, n_layers=2), {"norm_after": True}),
        (OLMO3.with_rope_scaling(YaRNRoPEScalingConfig()), {"windows": [4096] * 3 + [None]}),
        (
            OLMO3.with_rope_scaling(ABFRoPEScalingConfig()),
            {"rope_theta": 8_000_000, "sliding_rope_theta": 500_000, "rope_scaling": None},
        ),
        (TransformerConfig.llama3_8B(128256, n_layers=2), {"kv_heads": 8}),
        (TransformerConfig.qwen3_0_6B(151936, n_layers=2), {"head_size": 128}),
        (FUSED, {}),
    ],
    ids=["olmo2", "olmo3-yarn", "olmo3-abf", "llama3", "qwen3", "fused"],
)
def test_the_librarys_own_models_have_the_same_weights_here(theirs, expected):
    values, names = model.translate(json.loads(json.dumps(theirs.as_config_dict())), Findings())
    ours = config_from_dict({"model": values | {"vocab_size": theirs.vocab_size}}).model
    shapes = {n: shape for part in tensor_parts(ours, names).values() for n, shape in part.items()}
    assert shapes == {n: p.shape for n, p in theirs.build(init_device="meta").named_parameters()}
    assert {key: getattr(ours, key) for key in expected} == expected


@pytest.mark.parametrize("size", [2, 4, 6, 16, 128])
def test_yarn_has_olmo_cores_frequencies_wherever_its_ramp_falls(size):
    cpu, shape = torch.device("cpu"), {"d_model": size, "n_heads": 1, "n_layers": 1}
    for theta, length in itertools.product((10, 10_000, 500_000), (4, 16, 512, 8192)):
        yarn = YaRNRoPEScalingConfig(old_context_len=length)
        theirs = TransformerConfig.llama_like(
            **shape, vocab_size=50304, rope_theta=theta, rope_scaling=yarn
        )
        values, _ = model.translate(json.loads(json.dumps(theirs.as_config_dict())), Findings())
        ours = frequencies(size, theta, config_from_dict({"model": values}).model.rope_scaling, cpu)
        expected, _ = yarn.compute_scaled_inv_freq(theta, size, cpu)
        torch.testing.assert_close(ours, expected, atol=0, rtol=1e-6)


def test_a_clusters_settings_are_carried_or_listed(core_runs, tmp_path):
    callbacks = "olmo_core.train.callbacks"
    changes = {
        "train_module.dp_config": {"name": "hsdp", "param_dtype": "bfloat16"},
        "train_module.compile_model": True,
        "train_module.cp_config": {"degree": 2},
        "train_module.float8_config": {"enabled": False},
        "train_module.ac_config": {"mode": "selected_blocks", "block_interval": 2},
        "trainer.hard_stop": {"value": 5000, "unit": "tokens"},
        "trainer.steps_to_skip": [{"start": 3, "stop": 13}],
        "trainer.callbacks.charts": {"_CLASS_": f"{callbacks}.wandb.WandBCallback"},
        "data_loader.seed": 1,
        "train_module.optim.weight_decay": 0.5,
        "dataset.paths": None,
        "dataset.mix": "OLMo-mix-0925",
        "dataset.mix_base_dir": str(tmp_path),
        "dataset.tokenizer.identifier": "allenai/dolma2-tokenizer",
    }
    copy = edited(core_runs / "olmo3/step12", tmp_path / "copy", changes)
    (copy / "data_paths.txt").unlink()
    file = imported(copy, tmp_path / "run.yaml")
    config, notes = load_config(file), file.read_text().partition("run_name")[0]
    assert (config.precision, config.fsdp.precision) == ("amp_bf16", "mixed")
    assert config.compile and config.activation_checkpointing == "one_in_two"
    assert config.stop_at == 20 and config.context_parallel == 2
    assert len(config.data.paths) > 100 and config.data.paths[0].startswith(str(tmp_path))
    # As at OLMo-core's own resume, what was saved wins over an edited config.
    assert (config.data.seed, config.optimizer.weight_decay) == (34522, 0.1)
    assert all(word in notes for word in ("hsdp", "charts", "weight_decay"))


def test_a_config_in_the_form_of_release_2_2_is_read(core_runs, tmp_path):
    checkpoint = core_runs / "olmo3/step12"
    mixer = json.loads((checkpoint / "config.json").read_text())["model"]["block"]["sequence_mixer"]
    changes = {"model.block.attention": mixer, "model.block.sequence_mixer": None}
    changes |= {"dataset._CLASS_": "olmo_core.data.numpy_dataset.NumpyDatasetConfig"}
    older = open_foreign(edited(checkpoint, tmp_path / "a", changes | {"dataset.name": "fsl"}))
    assert older.description == open_foreign(checkpoint).description
    varied = open_foreign(edited(checkpoint, tmp_path / "b", changes | {"dataset.name": "vsl"}))
    assert varied.obstacles == ("dataset.name is vsl",)

    rule = {"_CLASS_": "olmo_core.data.numpy_dataset.InstanceFilterConfig"}
    filtered = edited(checkpoint, tmp_path / "c", {"dataset.instance_filter_config": rule})
    assert "denominator" not in str(open_foreign(filtered).notes)
    (filtered / ".metadata.json").write_text('{"version": "2.2.0"}')
    assert "denominator" in str(open_foreign(filtered).notes)


def test_the_config_of_olmo3s_second_half_is_followed():
    """Its dataset has keys of other kinds', and it stops with its first epoch."""
    dataset = NumpyFSLDatasetConfig.from_data_mix(
        "OLMoE-mix-0824", tokenizer=TokenizerConfig.dolma2(), mix_base_dir=".", sequence_length=8192
    ).as_config_dict()
    dataset |= {"_CLASS_": "olmo_core.data.numpy_dataset.NumpyDatasetConfig", "name": "fsl"}
    curriculum = {"_CLASS_": "olmo_core.data.numpy_dataset.VSLCurriculumConfig", "num_cycles": 8}
    dataset |= {"max_sequence_length": 8192, "min_sequence_length": 256}
    config = {"dataset": dataset | {"vsl_curriculum": curriculum}}
    config["data_loader"] = NumpyDataLoaderConfig(1 << 22, seed=34521).as_config_dict()
    findings = Findings()
    values, _ = data.translate(config, {}, None, findings)
    assert len(values["paths"]) > 1000 and values["seed"] == 34522
    lengths = {"max_duration": {"value": 7 * 10**12, "unit": "tokens"}}
    lengths["hard_stop"] = {"value": 1, "unit": "epochs"}
    for epoch, stop in enumerate([1, None]):
        values = trainer.run_settings(lengths, Progress(step=9, epoch=epoch), 1 << 22, findings)
        assert (values.get("stop_at_epoch"), values.get("stop_at")) == (stop, None)
    assert not findings.obstacles


def test_the_long_context_stages_fp8_and_context_parallelism_are_carried():
    values, names = model.translate(json.loads(json.dumps(OLMO3.as_config_dict())), Findings())
    values |= {"vocab_size": 100278, "max_sequence_length": 65536}
    parts, findings = tensor_parts(config_from_dict({"model": values}).model, names), Findings()
    official = Float8Config(ao=AOFloat8LinearConfig.recommended()).as_config_dict()
    assert float8.translate(official, parts, findings) == {"recipe": "tensorwise", "exclude": []}
    by_row = {"ao_recipe": "rowwise", "modules_to_ignore": ["blocks.1.feed_forward.w2"]}
    expected = {"recipe": "rowwise", "exclude": ["*blocks.1.ff_out"]}
    assert float8.translate(by_row, parts, findings) == expected
    for theirs, ours in ((8, 8), (64, 32)):
        assert trainer.context_parallel({"cp_config": {"degree": theirs}}, values, findings) == ours
    assert not findings.obstacles


def test_a_finished_run_is_said_to_be_so(core_runs, tmp_path):
    checkpoint = core_runs / "olmo3/step12"
    assert "max_duration" not in str(open_foreign(checkpoint).notes)
    end = {"trainer.max_duration": {"value": 12, "unit": "steps"}}
    assert "max_duration" in str(open_foreign(edited(checkpoint, tmp_path / "a", end)).notes)


@pytest.mark.slow
def test_a_run_in_a_bucket_is_imported(core_runs, tmp_path, s3, monkeypatch):  # noqa: F811
    use_environment(monkeypatch, s3.environment)
    run, folder = s3.url(), core_runs / "olmo3_yarn/step13"
    for file in filter(Path.is_file, folder.rglob("*")):
        remote.upload(file, remote.join(run, "step13", str(file.relative_to(folder))))
    remote.upload(folder / "train/rank0.pt", f"{run}/step14/train/rank0.pt")  # Still being saved.
    assert load_config(imported(run, tmp_path / "run.yaml")).load_path == f"{run}/step13"
    name = "exp_avg/transformer.blocks.3.att_proj.weight"
    assert torch.equal(open_foreign(run).read(name), open_foreign(folder).read(name))


@pytest.mark.slow
def test_a_checkpoint_is_exported_with_olmo_cores_logits(core_runs, tmp_path):
    from olmo_core.distributed.checkpoint import load_model_and_optim_state
    from transformers import AutoModelForCausalLM

    checkpoint = core_runs / "olmo3_yarn/step13"
    with pytest.raises(UserError, match="--tokenizer"):
        export(str(checkpoint), tmp_path / "hf", "hf")
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(60)}, "w0")
    tokenizers.Tokenizer(words).save(file := str(tmp_path / "tokenizer.json"))
    export(str(checkpoint), tmp_path / "hf", "hf", tokenizer=file)
    settings = json.loads((checkpoint / "config.json").read_text())["model"]
    theirs, ids = TransformerConfig.from_dict(settings).build(), torch.arange(60)[None]
    load_model_and_optim_state(checkpoint / "model_and_optim", theirs)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(ids).logits
    torch.testing.assert_close(logits, theirs(ids)[..., : logits.shape[-1]], atol=1e-5, rtol=0)
