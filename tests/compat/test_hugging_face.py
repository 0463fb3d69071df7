"""Hugging Face models both ways, with `transformers` as the judge."""

import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.models import WordLevel

from olmo_resume.commands.export.writing import export
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface import hub
from olmo_resume.compat.huggingface import writer as hf_writer
from olmo_resume.compat.huggingface.reader import model_of
from olmo_resume.config import config_to_dict
from olmo_resume.config.changes import compare
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import CheckpointError, ConfigError, UserError
from olmo_resume.storage import remote
from tests.compat.published import (
    LLAMA,
    MODELS,
    QWEN_WINDOWS,
    TOKENS,
    exported,
    our_logits,
    published,
)
from tests.compat.support import (
    OLMO1,
    OLMO2,
    InMemory,
    assert_same_bits,
    rows_of,
    serving,
    tensors_of,
)
from tests.data.servers import use_hub


def weights_of(source):
    return {f"model/{name}": tensor for name, tensor in source.of_kind("model").items()}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_gives_our_logits(name, tmp_path):
    source = InMemory(MODELS[name])
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        exported(source, tmp_path / "hf"), output_loading_info=True
    )
    assert not any(report.values())
    assert theirs.config.model_type == name.partition(",")[0]
    ours = our_logits(source.config.model, source)
    assert ours.std() > 0.5
    assert (theirs.eval()(TOKENS).logits - ours).abs().max() < 1e-5


def test_the_tokenizer_is_included(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        exported(InMemory(OLMO2), tmp_path / "a")
    )
    assert tokenizer("né 1")["input_ids"] == list("né 1".encode())
    assert tokenizer.decode(list("né 1".encode())) == "né 1"
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (256, 257)


def test_special_ids_that_training_never_used_are_put_right(tmp_path):
    source = InMemory(OLMO2 | {"eos_token_id": 0, "pad_token_id": 50256})
    tokenizer = Tokenizer(
        tokenizers.Tokenizer(WordLevel({"a": 0, "b": 1, "<|endoftext|>": 2}, "a"))
    )
    hf_writer.write_hf(source, source.config.model, tokenizer, tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert (theirs.generation_config.eos_token_id, theirs.config.pad_token_id) == (2, None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").eos_token == "<|endoftext|>"


@pytest.mark.parametrize("name", [name for name in MODELS if "llama blocks" not in name])
def test_a_round_trip_in_several_files_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_writer, "MAX_FILE_BYTES", 20_000)
    source = InMemory(MODELS[name])
    back = open_foreign(folder := exported(source, tmp_path / "hf"))
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_same_bits(tensors_of(back), weights_of(source))
    assert compare(back.description.config, config_to_dict(source.config)) == []
    assert back.description.progress is None
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


HF_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HF_LLAMA3 = HF_YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 16.0}


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("olmo", torch.float16, {"tie_word_embeddings": True, "clip_qkv": 0.5}),
        (
            "olmo2",
            torch.bfloat16,
            {"num_key_value_heads": 2, "rope_theta": 90, "rms_norm_eps": 0.1},
        ),
        ("olmo2", torch.float32, {}),
        ("olmo3", torch.float32, {"sliding_window": 4, "rope_scaling": HF_YARN}),
        ("olmo3", torch.bfloat16, {"sliding_window": 5, "rope_theta": 50, "head_dim": 6}),
        ("olmo3", torch.float32, {"layer_types": ["full_attention"] * 4, "rope_scaling": HF_YARN}),
        ("ministral", torch.float32, {"layer_types": ["full_attention"] * 4, "head_dim": 8}),
        ("llama", torch.float32, {"rope_scaling": HF_LLAMA3, "tie_word_embeddings": True}),
        ("llama", torch.bfloat16, {"head_dim": 4, "rope_theta": 30, "num_key_value_heads": 1}),
        ("mistral", torch.bfloat16, {"sliding_window": 4, "rope_scaling": HF_YARN}),
        ("mistral", torch.float32, {"sliding_window": None}),
        ("qwen2", torch.bfloat16, {"sliding_window": 4, "tie_word_embeddings": True}),
        ("qwen2", torch.bfloat16, {"attention_bias": True}),
        ("qwen2", torch.float32, QWEN_WINDOWS | {"rope_scaling": HF_YARN}),
        ("qwen3", torch.bfloat16, QWEN_WINDOWS | {"head_dim": 16}),
        (
            "qwen3",
            torch.float32,
            {"head_dim": 8, "rope_scaling": HF_YARN | {"mscale": 2, "mscale_all_dim": 1}},
        ),
    ],
)
def test_folders_that_transformers_wrote(family, dtype, settings, tmp_path):
    theirs, folder = published(family, dtype, **settings), tmp_path / "theirs"
    logits = theirs(TOKENS).logits
    if dtype == torch.float32:  # As older releases saved.
        theirs.config.save_pretrained(folder)
        torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    else:
        theirs.to(dtype).save_pretrained(folder, max_shard_size=20_000)
    source = open_foreign(folder)
    assert {getattr(torch, spec.dtype) for spec in source.specs.values()} == {dtype}
    model = model_of(source.description.config["model"])
    assert (our_logits(model, source) - logits).abs().max() < 2e-5

    export(str(folder), tmp_path / "back", "hf", tokenizer="bytes")
    weights = {name: value.data for name, value in theirs.named_parameters()}
    assert_same_bits(load_file(tmp_path / "back/model.safetensors"), weights)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", dtype="float32")
    assert type(back) is type(theirs)
    assert (back(TOKENS).logits - logits).abs().max() < 1e-6


@pytest.mark.parametrize("name", ["olmo3", "llama", "qwen2"])
@pytest.mark.parametrize("other", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_an_export_states_its_rope_whole_for_transformers_4_and_for_5(name, other, tmp_path):
    source = InMemory(MODELS[name])
    config = exported(source, tmp_path / "hf") / "config.json"
    values = json.loads(config.read_text())
    config.write_text(json.dumps({key: values[key] for key in values.keys() - other}))
    back = open_foreign(config.parent)
    assert compare(back.description.config, config_to_dict(source.config)) == []


_LOGITS_OF_VERSION_4 = """
import pathlib, sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in map(pathlib.Path, sys.argv[1:]):
    tokens, logits = torch.load(folder / "logits.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    assert (model(tokens).logits - logits).abs().max() < 1e-5, folder
"""


@pytest.mark.slow
def test_transformers_4_gives_our_logits_too(tmp_path):
    packages = "transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"
    install = "install", "--quiet", "--no-deps", "--no-compile", f"--target={tmp_path / 'old'}"
    subprocess.run([sys.executable, "-m", "pip", *install, *packages], check=True, timeout=600)
    warned_of = "olmo3, two bases", "olmo3, all sliding and scaled"
    names = [name for name in MODELS if name not in warned_of]
    for name in names:
        folder = exported(source := InMemory(MODELS[name]), tmp_path / name)
        torch.save((TOKENS, our_logits(source.config.model, source)), folder / "logits.pt")
    command = [sys.executable, "-c", _LOGITS_OF_VERSION_4, *(tmp_path / name for name in names)]
    subprocess.run(command, cwd=tmp_path / "old", check=True, timeout=600)


def test_an_export_warns_of_a_transformers_that_scales_sliding_layers(
    tmp_path, monkeypatch, caplog
):
    exported(InMemory(MODELS["olmo3"]), tmp_path / "a")
    assert "sliding layers" not in caplog.text
    # Like those releases, Ministral has one table of angles for all of its layers.
    library = SimpleNamespace(
        Olmo3Model=transformers.MinistralModel,
        Olmo3Config=functools.partial(transformers.MinistralConfig, head_dim=16),
        __spec__=transformers.__spec__,
    )
    monkeypatch.setitem(sys.modules, "transformers", library)
    exported(InMemory(MODELS["olmo3"]), tmp_path / "b")
    assert "applies it to the sliding layers too" in caplog.text


@pytest.mark.parametrize(
    ("rope", "differs"),
    [
        ({"rope_theta": 500_000, "rope_scaling": HF_YARN}, False),
        ({"rope_theta": 100}, True),
        ({"rope_parameters": HF_YARN | {"rope_theta": 500_000}}, True),
    ],
)
def test_an_olmo3_with_one_rope_is_read_as_trained_with_a_word_of_transformers(
    rope, differs, tmp_path
):
    published("olmo3", sliding_window=4).save_pretrained(tmp_path)
    values = json.loads((file := tmp_path / "config.json").read_text())
    del values["rope_parameters"]
    file.write_text(json.dumps(values | rope))
    model = model_of((source := open_foreign(tmp_path)).description.config["model"])
    assert model.rope_under(4) == (rope.get("rope_theta", 500_000), None)
    assert (model.rope_scaling is None) == (rope == {"rope_theta": 100})
    assert ("other logits" in str(source.notes)) == differs


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    file = exported(source := InMemory(LLAMA), tmp_path / "hf") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    assert_same_bits(tensors_of(open_foreign(file.parent)), weights_of(source))


def test_a_tied_head_that_differs_in_its_last_row_is_refused_by_whoever_reads_that(tmp_path):
    file = exported(InMemory(LLAMA), tmp_path / "hf") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, file)
    source = open_foreign(file.parent)
    source.load(rows_of(source, 0, 2))
    with pytest.raises(CheckpointError, match=r"lm_head\.weight differs"):
        source.load(rows_of(source, 1, 2))


def test_each_rank_reads_only_its_own_rows(tmp_path, monkeypatch):
    source, sizes = open_foreign(exported(InMemory(MODELS["qwen2"]), tmp_path / "hf")), []
    read = remote.read_range
    monkeypatch.setattr(remote, "read_range", lambda *span: sizes.append(span[2]) or read(*span))
    source.load(shards := rows_of(source, 1, 3))
    assert sum(sizes) == sum(shard.local.nbytes for shard in shards.values())


def test_classic_olmo_is_not_given_a_model_that_it_cannot_build(tmp_path):
    folder = exported(InMemory(MODELS["mistral"]), tmp_path / "hf")
    with pytest.raises(UserError, match=r"Classic OLMo has no model\.sliding_windows\."):
        export(str(folder), tmp_path / "step0-unsharded", "olmo")


def test_olmos_own_wrapper_for_transformers(tmp_path):
    source = InMemory(OLMO1)
    config = {"model_type": "hf_olmo", "custom": {"name": "planted.Model"}, **OLMO1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {f"model.{name}": tensor for name, tensor in source.of_kind("model").items()}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert_same_bits(tensors_of(open_foreign(tmp_path)), weights_of(source))
    # Or `import` would write a config that runs whatever code the model's author named.
    assert "planted" not in str(open_foreign(tmp_path).description.config)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (OLMO1, {"rope": False}),
        (OLMO1, {"activation_type": "gelu"}),
        (OLMO1, {"layer_norm_eps": 1e-6}),
        (OLMO1, {"layer_norm_with_affine": True}),
        (OLMO1, {"include_bias": True}),
        (OLMO2, {"scale_logits": True}),
        (OLMO2, {"clip_qkv": 8}),
        (OLMO2, {"sliding_windows": [4, 8]}),
        (OLMO2, {"qkv_bias": True}),
        (OLMO1, {"sliding_windows": [4]}),
        (OLMO2, {"bias_for_layer_norm": True}),
        (OLMO2, {"embedding_layer_norm": True}),
        (OLMO2, {"attention_layer_norm_with_affine": False}),
        (MODELS["olmoe"], {"clip_qkv": 8}),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(model, change, tmp_path):
    with pytest.raises(ConfigError, match=f"but model.{next(iter(change))} is [^;]*$"):
        exported(InMemory(model | change), tmp_path / "hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2', which is none of olmo, "),
        ({"architectures": ["Olmo2ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"rope_type": "yarn", "truncate": False}}, "truncate is False"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"mlp_bias": True}, "mlp_bias is True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is None"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        (
            {"model_type": "olmo3", "architectures": None, "layer_types": ["linear_attention"] * 2},
            "layer_types, 2 of .'linear_attention'",
        ),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_hidden_layers": 3}, "lacks the model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"num_key_value_heads": 2}, "lacks the model.layers.0"),
    ],
)
def test_models_that_cannot_be_trained_here_are_refused(change, message, tmp_path):
    config = exported(InMemory(OLMO2), tmp_path / "hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        open_foreign(config.parent)


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """A stand-in for the hub on loopback, with an empty cache. Gives the requests it gets."""
    (tmp_path / "hub").mkdir()
    (tmp_path / "work" / "runs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    with serving(tmp_path / "hub") as (url, requests):
        use_hub(monkeypatch, url, tmp_path / "cache")
        yield requests


@pytest.mark.parametrize(("name", "revision"), [("a/olmo", "main"), ("hf://a/olmo@v1", "v1")])
def test_a_model_is_loaded_by_its_hub_name(local_hub, tmp_path, monkeypatch, name, revision):
    from huggingface_hub import constants

    monkeypatch.setattr(hf_writer, "MAX_FILE_BYTES", 50_000)
    folder = exported(source := InMemory(OLMO2), tmp_path / "hub/a/olmo/resolve" / revision)
    folder.with_name("a" * 40).symlink_to(folder)
    assert_same_bits(tensors_of(open_foreign(name)), weights_of(source))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # As on a node with no network.
    assert_same_bits(tensors_of(open_foreign(name)), weights_of(source))


def test_every_chat_template_comes_from_the_hub(local_hub, tmp_path):
    folder = exported(InMemory(OLMO2), tmp_path / "hub/a/chat/resolve/main")
    folder.with_name("a" * 40).symlink_to(folder)
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=templates).save_pretrained(
        folder
    )
    files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
    (listing := tmp_path / "hub/api/models/a/chat").parent.mkdir(parents=True)
    listing.write_text(json.dumps({"id": "a/chat", "siblings": files}))
    export("a/chat", tmp_path / "back", "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").chat_template == templates


def test_a_wrong_hub_name_costs_one_request(local_hub):
    with pytest.raises(CheckpointError, match=r"'rnus/mine'.*no such folder.*HTTP 404"):
        open_foreign("rnus/mine")
    assert len(local_hub) == 1


@pytest.mark.parametrize("path", ["runs/mine", "rnus/step10", "rnus/latest", "./a/b", "a/b/c", "a"])
def test_a_mistyped_path_is_not_asked_of_the_hub(local_hub, path):
    assert not hub.is_hub_name(path)
    assert open_foreign(path) is None
    assert not local_hub
