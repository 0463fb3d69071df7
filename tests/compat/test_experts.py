"""Experts from and to Hugging Face. `test_hugging_face.py` has their exports' logits."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from olmo_resume.commands.average.mean import average
from olmo_resume.commands.export.writing import export, write_for_transformers
from olmo_resume.commands.generate.models import ModelChoice, open_model
from olmo_resume.commands.generate.sampling import Sampling
from olmo_resume.commands.main import main
from olmo_resume.compat.average import write_average
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface.reader import model_of
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.errors import CheckpointError, ConfigError, UserError
from olmo_resume.model.experts.router import Router
from olmo_resume.storage import remote
from tests.compat.published import MODELS, MOE, TOKENS, exported, our_logits, published
from tests.compat.support import InMemory, assert_same_bits, rows_of
from tests.runs import Lab

QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 16}
PUBLISHED = [
    ("olmoe", {"num_experts": 6, "num_experts_per_tok": 3}),
    ("flex_olmo", {"pad_token_id": 1, "norm_topk_prob": True}),
    ("qwen3_moe", QWEN | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 4}),
    ("qwen3_moe", QWEN | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ("mixtral", {"num_local_experts": 3, "head_dim": 4}),
]
BIAS = "transformer.blocks.1.router.bias"


def imported(folder):
    source = open_foreign(folder)
    return source, model_of(source.description.config["model"])


@pytest.mark.parametrize(("family", "settings"), PUBLISHED)
def test_a_published_model_gives_its_logits_and_comes_back_unchanged(family, settings, tmp_path):
    theirs = published(family, **settings)
    theirs.save_pretrained(tmp_path / "hub")
    theirs.save_pretrained(tmp_path / "stacked", save_original_format=False)
    logits, expected = theirs(TOKENS).logits, load_file(tmp_path / "hub/model.safetensors")
    for name in ("hub", "stacked"):
        source, model = imported(tmp_path / name)
        assert (our_logits(model, source) - logits).abs().max() < 2e-5
        export(str(tmp_path / name), back := tmp_path / f"{name} back", "hf", tokenizer="bytes")
        assert_same_bits(load_file(back / "model.safetensors"), expected)
    again = transformers.AutoModelForCausalLM.from_pretrained(back)
    assert again.config.router_aux_loss_coef == theirs.config.router_aux_loss_coef
    assert (again(TOKENS).logits - logits).abs().max() < 1e-6


@pytest.mark.slow
def test_an_import_trains_on_spread_experts_from_the_loss_that_transformers_has(tmp_path):
    lab, theirs = Lab(tmp_path, instances=(8,)), published("qwen3_moe", **PUBLISHED[3][1])
    theirs.save_pretrained(lab / "hub")
    lab.config.unlink()
    settings = f"--data.paths={lab.paths}", "--model.max_sequence_length=16", "--max_duration=1"
    assert main(["import", str(lab / "hub"), f"--output={lab.config}", *settings]) == 0
    lab.train("run", "--expert_parallel=2")
    ids = torch.from_numpy(np.fromfile(lab.paths[0], np.uint16).astype(int)).view(8, 16)
    expected = theirs(ids, labels=ids).loss.item()
    assert lab.rows("run")[0]["train/CrossEntropyLoss"] == pytest.approx(expected, rel=1e-5)

    export(str(lab / "run"), lab / "hf", "hf", tokenizer="bytes")
    trained = transformers.AutoModelForCausalLM.from_pretrained(lab / "hf")
    assert trained(ids, labels=ids).loss < expected


def test_each_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    published("olmoe", num_experts=6, num_experts_per_tok=2).save_pretrained(tmp_path)
    source, sizes, read = open_foreign(tmp_path), [], remote.read_range
    monkeypatch.setattr(remote, "read_range", lambda *span: sizes.append(span[2]) or read(*span))
    shards = {name: shard for name, shard in rows_of(source, 1, 3).items() if "experts" in name}
    source.load(shards)
    assert sizes == [40 * 32 * 4] * (4 * 2 * 3)  # Of 4 layers, 2 experts with 3 matrices each.


def test_an_import_keeps_the_strength_of_the_balancing_loss(tmp_path):
    published("olmoe", num_experts=8, num_hidden_layers=1).save_pretrained(tmp_path / "olmoe")
    moe = imported(tmp_path / "olmoe")[1].moe
    assert (moe.balance_loss, moe.z_loss) == (0.01, 0.001)  # As its report gives them.

    theirs = published("mixtral", num_hidden_layers=1, router_aux_loss_coef=0.02)
    theirs.save_pretrained(tmp_path / "mixtral")
    moe, gate, inputs = imported(tmp_path / "mixtral")[1].moe, theirs.model.layers[0].mlp.gate, []
    gate.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    expected = 0.02 * theirs(TOKENS, output_router_logits=True).aux_loss
    router = Router(32, moe)
    router.weight = gate.weight
    found = moe.balance_loss * router(inputs[0].flatten(0, -2)).balance.loss
    assert (found.item(), moe.z_loss) == (pytest.approx(expected.item()), 0)


def with_a_bias(folder, **model):
    """A folder of weights whose second router sends every token to its last expert."""
    source = InMemory(MODELS["olmoe"] | model)
    source.tensors[f"model/{BIAS}"][-1] = 1.001
    folder.mkdir()
    weights = {name: lazy_tensor(source, f"model/{name}") for name in weight_names(source)}
    write_average(folder, weights, source.description, [])
    return source


def test_a_routers_bias_is_never_lost_in_silence(tmp_path, caplog):
    source = with_a_bias(tmp_path / "run")
    with pytest.raises(UserError, match=r"moved the bias of 1 router.*--force"):
        export(str(tmp_path / "run"), tmp_path / "hf", "hf")
    export(str(tmp_path / "run"), tmp_path / "hf", "hf", force=True)
    assert "other logits" in caplog.text
    with pytest.raises(UserError, match=r"Classic OLMo has no model\.moe"):
        export(str(tmp_path / "run"), tmp_path / "olmo", "olmo")

    with_a_bias(tmp_path / "other", moe=MOE | {"balance_loss": 0.1})
    average([str(tmp_path / "run"), str(tmp_path / "other")], tmp_path / "mean")
    export(str(tmp_path / "mean"), tmp_path / "bare", "safetensors", dtype="bfloat16")
    kept = load_file(tmp_path / "bare/model.safetensors")
    assert_same_bits({BIAS: kept[BIAS]}, {BIAS: source.read(f"model/{BIAS}")})


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_sample_is_that_of_the_trained_model(has_bias, tmp_path):
    odd = {"mlp_hidden_size": 70}  # The default kernel of transformers cannot take this width.
    if has_bias:
        source = with_a_bias(tmp_path / "run", **odd)
    else:
        exported(source := InMemory(MODELS["olmoe"] | odd), tmp_path / "run")
    ids = [5, 6]
    for _ in range(8):
        ids.append(
            int(our_logits(source.config.model, source, torch.tensor([ids]))[0, -1].argmax())
        )
    (tmp_path / "text").mkdir()
    model = open_model(ModelChoice(str(tmp_path / "run")), tmp_path / "text")
    assert model.continue_ids(ids[:2], Sampling(max_tokens=8), []) == ids[2:]


@pytest.mark.parametrize(
    ("family", "moe"),
    [
        ("olmoe", {"scores": "sigmoid"}),
        ("olmoe", {"dense_layers": [0]}),
        ("qwen3_moe", {"shared_experts": 1}),
        ("mixtral", {"renormalize": False}),
    ],
)
def test_routing_that_transformers_lacks_is_refused_by_name(family, moe, tmp_path):
    source = InMemory(MODELS[family] | {"moe": MODELS[family]["moe"] | moe})
    with pytest.raises(ConfigError, match=r"but model\.[^;]*$"):
        write_for_transformers(
            source, source.config, tmp_path / "hf", tokenizer=None, dtype=None, force=False
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ({"num_experts": 4}, r"lacks the model\.layers\.0\.mlp\.gate"),
        ({"num_experts": "5"}, "num_experts is '5'"),
        ({"num_experts": 10**9}, "more than 131,072 experts"),
        ({"num_experts_per_tok": 6}, "top_k"),
        ({"router_aux_loss_coef": "much"}, "router_aux_loss_coef"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, tmp_path):
    config = exported(InMemory(MODELS["olmoe"]), tmp_path / "hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        open_foreign(config.parent)
