"""Hugging Face models both ways, with `transformers` as the judge."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.huggingface import hub
from olmo_resume.compat.huggingface import writer as hf_writer
from olmo_resume.compat.huggingface.reader import model_of
from olmo_resume.config import config_to_dict
from olmo_resume.config.changes import compare
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import CheckpointError, ConfigError
from olmo_resume.model.transformer import Transformer
from tests.compat.support import OLMO1, OLMO2, InMemory, assert_same_bits, serving, tensors_of

TOKENS = torch.randint(256, (3, 16), generator=torch.Generator().manual_seed(0))
MODELS = {
    "olmo": OLMO1,
    "olmo, grouped and untied": OLMO1 | {"n_kv_heads": 2, "weight_tying": False, "rope_theta": 77},
    "olmo, llama blocks": OLMO1 | {"block_type": "llama", "norm_after": True},
    "olmo2": OLMO2,
    "olmo2, one key head and tied": OLMO2 | {"multi_query_attention": True, "weight_tying": True},
}


def our_logits(model, source):
    with torch.device("meta"):
        network = Transformer(model)
    weights = {name: source.read(f"model/{name}").float() for name, _ in network.named_parameters()}
    network.load_state_dict(weights, assign=True)
    return network.eval()(TOKENS)


def exported(source, folder, dtype=None):
    hf_writer.write_hf(source, source.config.model, load_tokenizer("bytes").backend, folder, dtype)
    return folder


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
    tokenizer = Tokenizer(WordLevel({"a": 0, "b": 1, "<|endoftext|>": 2}, "a"))
    hf_writer.write_hf(source, source.config.model, tokenizer, tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert (theirs.generation_config.eos_token_id, theirs.config.pad_token_id) == (2, None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").eos_token == "<|endoftext|>"


@pytest.mark.parametrize("model", [OLMO1, OLMO2])
def test_a_round_trip_in_several_files_changes_nothing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_writer, "MAX_FILE_BYTES", 20_000)
    source = InMemory(model)
    back = open_foreign(folder := exported(source, tmp_path / "hf"))
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_same_bits(tensors_of(back), weights_of(source))
    assert compare(back.description.config, config_to_dict(source.config)) == []
    assert back.description.progress is None
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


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
    ],
)
def test_folders_that_transformers_wrote(family, dtype, settings, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "vocab_size": 300, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_hidden_layers=2, num_attention_heads=4, **settings
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in theirs.requires_grad_(False).parameters():
        parameter.copy_((0.2 * torch.randn_like(parameter) + (parameter.ndim == 1)).to(dtype))
    logits = theirs(TOKENS).logits
    if dtype == torch.float32:  # As older releases saved.
        config.save_pretrained(tmp_path)
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        theirs.to(dtype).save_pretrained(tmp_path, max_shard_size=20_000)
    source = open_foreign(tmp_path)
    assert {getattr(torch, spec.dtype) for spec in source.specs.values()} == {dtype}
    model = model_of(source.description.config["model"])
    assert (our_logits(model, source) - logits).abs().max() < 1e-5


def test_olmos_own_wrapper_for_transformers(tmp_path):
    source = InMemory(OLMO1)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hf_olmo", **OLMO1}))
    weights = {f"model.{name}": tensor for name, tensor in source.of_kind("model").items()}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert_same_bits(tensors_of(open_foreign(tmp_path)), weights_of(source))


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
        (OLMO2, {"bias_for_layer_norm": True}),
        (OLMO2, {"embedding_layer_norm": True}),
        (OLMO2, {"attention_layer_norm_with_affine": False}),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(model, change, tmp_path):
    with pytest.raises(ConfigError, match=f"but model.{next(iter(change))} is [^;]*$"):
        exported(InMemory(model | change), tmp_path / "hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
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
    from huggingface_hub import constants

    (tmp_path / "hub").mkdir()
    (tmp_path / "work" / "runs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    with serving(tmp_path / "hub") as (url, requests):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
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


def test_a_wrong_hub_name_costs_one_request(local_hub):
    with pytest.raises(CheckpointError, match=r"'rnus/mine'.*no such folder.*HTTP 404"):
        open_foreign("rnus/mine")
    assert len(local_hub) == 1


@pytest.mark.parametrize("path", ["runs/mine", "rnus/step10", "rnus/latest", "./a/b", "a/b/c", "a"])
def test_a_mistyped_path_is_not_asked_of_the_hub(local_hub, path):
    assert not hub.is_hub_name(path)
    assert open_foreign(path) is None
    assert not local_hub
