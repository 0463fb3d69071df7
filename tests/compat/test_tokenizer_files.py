"""An export's tokenizer is the run's, whole, and gives the ids that `prepare` gave."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
from transformers import AutoTokenizer

from olmo_resume.commands.prepare import prepare
from olmo_resume.compat.huggingface.writer import write_hf
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.errors import UserError
from tests.compat.support import OLMO2, InMemory
from tests.data.helpers import surveyed
from tests.prepare.helpers import ids_of, word_tokenizer

EOS = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}{{ bos_token }} {{ m.content }} {{ eos_token }}{% endfor %}"


def trained_on(tmp_path, tokenizer, **model):
    """A checkpoint whose config does not name the tokenizer that made its data."""
    (tmp_path / "a.txt").write_text("red fox runs")
    prepared = prepare([tmp_path / "a.txt"], tokenizer, tmp_path / "data")
    source = InMemory(OLMO2 | {"eos_token_id": 1, "pad_token_id": 1} | model)
    source.description = replace(
        source.description, data=surveyed(prepared.paths, length=2).to_json()
    )
    return source, prepared


def chosen(source, *name):
    return choose_tokenizer(source, source.config.model, *name)


def exported(source, folder, *name):
    write_hf(source, source.config.model, chosen(source, *name), folder)
    return AutoTokenizer.from_pretrained(folder)


def test_the_export_adds_cuts_and_pads_nothing_as_prepare_did_not(tmp_path, caplog):
    path = word_tokenizer(tmp_path / "t/tokenizer.json", adds=f"<s> $A {EOS}")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(3)
    backend.enable_padding(length=9)
    backend.save(path)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (tmp_path / "t/tokenizer_config.json").write_text(json.dumps(settings))
    source, prepared = trained_on(tmp_path, path)
    loaded = exported(source, tmp_path / "out")
    bare = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert loaded("red fox runs").input_ids == bare.encode("red fox runs").ids == [2, 3, 4]
    assert ids_of(prepared) == [2, 3, 4, 1]
    assert "Nor will the export's" in caplog.text


@pytest.mark.parametrize("template_in", ["settings", "its own file"])
def test_the_template_and_the_roles_outlive_the_tokenizers_folder(tmp_path, template_in):
    path = word_tokenizer(tmp_path / "t/tokenizer.json", ["<s>", "<|im_end|>", "<unk>"])
    settings = {"bos_token": "<s>", "eos_token": {"content": "<|im_end|>", "__type": "AddedToken"}}
    if template_in == "settings":
        settings["chat_template"] = TEMPLATE
    else:
        (tmp_path / "t/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "t/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "t/special_tokens_map.json").write_text('{"unk_token": "<unk>"}')
    source, _ = trained_on(tmp_path, path)
    shutil.rmtree(tmp_path / "t")
    loaded = exported(source, tmp_path / "out")
    assert (loaded.bos_token_id, loaded.eos_token_id, loaded.unk_token_id) == (0, 1, 2)
    chat = loaded.apply_chat_template([{"role": "user", "content": "red"}], tokenize=False)
    assert chat == "<s> red <|im_end|>"
    assert json.loads((tmp_path / "out/config.json").read_text())["bos_token_id"] == 0


def test_generation_stops_at_what_ended_the_documents_and_no_word_is_the_pad(tmp_path, caplog):
    path = word_tokenizer(tmp_path / "t.json")
    source, _ = trained_on(tmp_path, path, eos_token_id=3, pad_token_id=2)
    exported(source, tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["eos_token_id"], config["pad_token_id"]) == (1, None)
    exported(InMemory(OLMO2 | {"eos_token_id": 3}), tmp_path / "unrecorded", path)
    assert "model.eos_token_id, 3, is the ordinary token 'fox'" in caplog.text


def test_a_tokenizer_that_is_only_the_default_or_too_small_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    word_tokenizer(tmp_path / "gpt2/tokenizer.json")
    large = OLMO2 | {"vocab_size": 2000, "embedding_size": 2000}
    for source, words in [
        (InMemory(OLMO2, tokenizer={}), "does not say which tokenizer"),
        (InMemory(large), "258 tokens, and the model 2,000"),
    ]:
        with pytest.raises(UserError, match=f"{words}.*--tokenizer"):
            chosen(source)
        assert chosen(source, "gpt2").vocab_size == 6


def test_another_tokenizer_than_the_datas_is_never_taken(tmp_path):
    source, _ = trained_on(tmp_path, path := word_tokenizer(tmp_path / "t.json"))
    word_tokenizer(tmp_path / "t.json", words=["fox", "red"])
    assert chosen(source).encode_batch(["red"]) == [[2]]
    with pytest.raises(UserError, match="their ids mean different things"):
        chosen(source, path)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match=r"gone or has changed.*--tokenizer"):
        chosen(source)
    assert chosen(source, word_tokenizer(tmp_path / "found.json")).vocab_size == 6


def test_tokens_that_were_appended_to_a_bare_file_join_the_models_own_settings(tmp_path):
    backend = tokenizers.Tokenizer.from_file(word_tokenizer(tmp_path / "t/tokenizer.json"))
    (tmp_path / "t/chat_template.jinja").write_text(TEMPLATE)
    backend.add_special_tokens(["<think>"])
    backend.save(path := str(tmp_path / "longer.json"))
    source, _ = trained_on(tmp_path, path)
    source.description.config["tokenizer"]["identifier"] = str(tmp_path / "t")
    loaded = exported(source, tmp_path / "out")
    assert (loaded.chat_template, loaded("<think>").input_ids) == (TEMPLATE, [6])
