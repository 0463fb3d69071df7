"""The files beside a tokenizer.json give the ids that `transformers` gives, also in an export."""

import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from olmo_resume.compat.huggingface.writer import write_hf
from olmo_resume.compat.tokenizer_choice import choose_tokenizer
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import ConfigError
from tests.compat.support import OLMO2, InMemory
from tests.data.helpers import surveyed
from tests.prepare.helpers import ids_of
from tests.prepare.trained import EOS, train

TEXT = "Random <think> variable </think>generators <end> <pad> <image>bytes<extra>"
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
CONFIG, ROLES, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def listed(**special):
    return {
        str(number): {"content": f"<{name}>", "special": flag, "lstrip": True, "normalized": False}
        for number, (name, flag) in enumerate(special.items(), 200)
    }


FOLDERS = {
    "listed in the config": {
        CONFIG: PLAIN
        | {"added_tokens_decoder": listed(think=False, end=True), "eos_token": "<end>"}
    },
    "listed in the older file": {
        CONFIG: PLAIN | {"eos_token": "<end>"},
        ADDED: {"<end>": 202, "<think>": 200, "</think>": 201},
    },
    "only named": {
        CONFIG: PLAIN
        | {"additional_special_tokens": ["<extra>", "<think>"], "image_token": "<image>"}
        | {"pad_token": "<pad>", "eos_token": {"content": "<end>", "__type": "AddedToken"}}
    },
    "named in a mapping": {CONFIG: PLAIN | {"extra_special_tokens": {"image_token": "<image>"}}},
    "named in the older file": {
        CONFIG: PLAIN,
        ROLES: {"eos_token": {"content": "<end>", "lstrip": True}}
        | {"additional_special_tokens": ["<think>"]},
    },
    "older files that are outdated": {
        CONFIG: PLAIN | {"added_tokens_decoder": listed(think=True)},
        ROLES: {"eos_token": "<end>"},
        ADDED: {"<pad>": 200},
    },
    "a prefix space": {
        CONFIG: PLAIN
        | {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
        | {"bos_token": EOS, "unk_token": EOS}
    },
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "t").mkdir()
    train("gpt2").save(str(tmp_path / "t/tokenizer.json"))
    return tmp_path / "t"


@pytest.mark.parametrize("kind", FOLDERS)
def test_prepare_and_the_export_have_the_ids_of_transformers(run, folder, tmp_path, kind):
    for name, content in FOLDERS[kind].items():
        (folder / name).write_text(json.dumps(content))
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs(TEXT).input_ids
    prepared = run("a.txt", TEXT.encode(), str(folder), special_tokens=True)
    assert ids_of(prepared) == [*expected, theirs.eos_token_id]

    folder.rename(tmp_path / "gone")
    source = InMemory(OLMO2)
    source.description = replace(
        source.description, data=surveyed(prepared.paths, length=2).to_json()
    )
    model = source.config.model
    write_hf(source, model, choose_tokenizer(source, model), tmp_path / "hf")
    back = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert (back(TEXT).input_ids, back.get_vocab()) == (expected, theirs.get_vocab())
    assert theirs.special_tokens_map.items() <= back.special_tokens_map.items()
    assert set(theirs.all_special_tokens) <= set(back.all_special_tokens)
    generation = json.loads((tmp_path / "hf/generation_config.json").read_text())
    assert generation["eos_token_id"] == theirs.eos_token_id


@pytest.mark.parametrize(
    ("name", "content"),
    [(CONFIG, '{"added_tokens_decoder": {"1": {}}}'), (ADDED, '{"a": "b"}'), (ADDED, "[1]")],
)
def test_a_bad_file_beside_the_tokenizer_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ConfigError, match=f"{name}.*Copy"):
        load_tokenizer(str(folder))
