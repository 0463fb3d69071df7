"""Models that `from_transformers` builds: their settings, and their way back to `transformers`."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from olmo_resume import from_transformers
from olmo_resume.checkpoint.source import TensorSpec
from olmo_resume.commands.export.writing import export, write_for_transformers
from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.model.build import build_spec
from olmo_resume.model.custom.huggingface import transformers_config
from tests.compat.published import published
from tests.compat.support import OLMO2, InMemory, assert_same_bits
from tests.forks.jobs import SMALL, flags, run_all
from tests.runs import Lab

QWEN = SMALL | {"model_type": "qwen3_moe", "head_dim": 24, "moe_intermediate_size": 8}
QWEN |= {"num_experts": 3, "num_experts_per_tok": 2}
HYBRID = SMALL | {"model_type": "olmo_hybrid", "linear_key_head_dim": 4, "linear_value_head_dim": 8}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}


def checkpoint_of(name, settings):
    """As the trainer saves the model of this builder, with random weights."""
    source = InMemory(OLMO2 | {"custom": {"name": name, "args": settings}})
    spec = build_spec(source.config)
    source.tensors = {name: torch.randn(shape) for name, shape in spec.shapes.weights.items()}
    source.specs = {n: TensorSpec(shape, "float32") for n, shape in spec.shapes.weights.items()}
    source.description = replace(source.description, environment=spec.record)
    return source


def write(source, folder, dtype=None, force=False):
    write_for_transformers(source, source.config, folder, tokenizer=None, dtype=dtype, force=force)
    return load_file(folder / "model.safetensors")


def test_a_setting_that_only_the_models_code_reads_is_taken_and_a_mistyped_one_is_not():
    model = from_transformers(TrainConfig(), **QWEN, vocab_size=8, rope_theta=77)
    assert model.model.layers[0].self_attn.q_proj.out_features == 2 * 24
    assert model.config.rope_parameters["rope_theta"] == 77
    with pytest.raises(ConfigError, match="no setting head_dims"):
        transformers_config(TrainConfig(), **QWEN, head_dims=8)


def test_a_setting_replaces_a_published_one_that_is_kept_under_another_name(tmp_path):
    transformers.Qwen3MoeConfig().save_pretrained(tmp_path)
    found = transformers_config(TrainConfig(), name=str(tmp_path), num_experts=9, rope_theta=77)
    assert (found.num_experts, found.rope_parameters["rope_theta"]) == (9, 77)


@pytest.mark.parametrize(
    ("builder", "settings", "renamed"),
    [
        ("olmo_resume.from_transformers", SMALL | {"model_type": "mixtral"}, {}),
        ("olmo_resume.from_transformers", HYBRID, {}),
        ("tests.compat.wrappers.Around", QWEN, {"inner.": ""}),
        (
            "tests.compat.wrappers.Apart",
            QWEN | {"tie_word_embeddings": True},
            {"trunk.": "model.", "head.": "model.embed_tokens."},
        ),
    ],
)
def test_an_export_has_the_tensors_of_save_pretrained(builder, settings, renamed, tmp_path):
    source = checkpoint_of(builder, settings)
    theirs = from_transformers(source.config, **settings)
    for name, tensor in source.of_kind("model").items():
        for old, new in renamed.items():
            name = name.replace(old, new)
        theirs.get_parameter(name).data = tensor
    theirs.bfloat16().save_pretrained(tmp_path / "theirs")
    expected = load_file(tmp_path / "theirs/model.safetensors")
    assert not expected.keys() <= theirs.state_dict().keys()
    assert_same_bits(write(source, tmp_path / "ours", "bfloat16"), expected)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same_bits(back.float().state_dict(), theirs.float().state_dict())


def test_what_a_users_module_adds_is_left_out_only_by_force(tmp_path, caplog):
    source = checkpoint_of("tests.compat.wrappers.Around", QWEN | {"value_head": True})
    with pytest.raises(UserError, match=r"2 tensor.* such as value\.weight.*--force"):
        write(source, tmp_path / "hf")
    assert "lm_head.weight" in write(source, tmp_path / "hf", force=True)
    assert "left out" in caplog.text


@pytest.mark.slow
def test_a_wrapped_pretrained_model_is_trained_and_exported_without_its_code(tmp_path):
    lab = Lab(tmp_path, model={"vocab_size": 258, "embedding_size": 258}, max_duration=1)
    settings = {key: value for key, value in QWEN.items() if key != "model_type"}
    theirs = published("qwen3_moe", **settings)
    theirs.generation_config.repetition_penalty = 1.5
    theirs.save_pretrained(lab / "base")
    arguments = {"name": str(lab / "base"), "pretrained": True}
    run_all(lab, [flags("run", {"name": "tests.compat.wrappers.Around", "args": arguments})])
    export(str(lab / "run/step0"), lab / "hf", "hf")
    assert_same_bits(*(load_file(lab / name / "model.safetensors") for name in ("hf", "base")))
    assert transformers.GenerationConfig.from_pretrained(lab / "hf").repetition_penalty == 1.5
