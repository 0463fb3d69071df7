"""Whatever a tokenizer's file asks for, a text has one list of ids."""

import json
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import normalizers

from olmo_resume.commands.prepare import documents, pieces, task
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.storage import hub
from tests.prepare.helpers import as_jsonl, byte_ids, ids_of, word_tokenizer
from tests.prepare.trained import EOS, KINDS, some_text, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    (backend := train("gpt2")).save(str(path))
    return str(path), backend


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_has_the_ids_of_the_whole(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(documents, "BLOCK", 200)
    monkeypatch.setattr(pieces, "PIECE", 200)
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 2000)
    (backend := train(kind)).save(path := str(tmp_path / "t.json"))
    for text in (some_text(1, 900), some_text(2, 400, between="")):
        expected = [*backend.encode(text).ids, 0]
        assert ids_of(run("a.txt", text.encode(), path)) == expected
        prepared = run("a.jsonl", as_jsonl([text] * 2).encode(), path, part_tokens=1000)
        assert ids_of(prepared) == expected * 2
    assert {path.stat().st_size for path in prepared.paths[:-1]} <= {2000}


def test_a_huge_record_is_never_tokenized_whole(run, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 2000)
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 8000)
    monkeypatch.setattr("olmo_resume.data.arrays._CHUNK_VALUES", 8000)  # Hashed at once.
    text = "red fox " * 100_000 + "runs"
    content = as_jsonl([text]).encode()
    tracemalloc.start()
    prepared, peak = run("a.jsonl", content), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids_of(prepared) == byte_ids([text])
    assert peak < 5 * len(text)  # A list of all its ids would take 8 bytes a character.


@pytest.mark.parametrize("kind", [*KINDS, "words", "bytes"])
def test_a_quoted_special_token_stays_text_unless_asked(run, tmp_path, caplog, kind):
    path = "bytes" if kind == "bytes" else word_tokenizer(tmp_path / "t.json")
    if kind in KINDS:
        train(kind).save(path)
    text = f"red {EOS} fox".encode()
    prepared = run("a.txt", text, path)
    assert ids_of(prepared).count(prepared.eos_id) == 1
    assert "which stayed text" in caplog.text
    assert ids_of(run("a.txt", text, path, special_tokens=True)).count(prepared.eos_id) == 2


def test_truncation_padding_dropout_and_added_tokens_are_turned_off(run, tmp_path, trained, caplog):
    backend = tokenizers.Tokenizer.from_file(trained[0])
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    backend.model.dropout = 0.5
    backend.post_processor = tokenizers.processors.BertProcessing((EOS, 0), (EOS, 0))
    backend.save(path := str(tmp_path / "t.json"))
    text = some_text(1, 50)
    assert ids_of(run("a.txt", text.encode(), path)) == [*trained[1].encode(text).ids, 0]
    assert "truncation and padding and dropout was turned off" in caplog.text
    assert "would add" in caplog.text
    assert load_tokenizer(path).fingerprint == load_tokenizer(trained[0]).fingerprint


def test_a_tokenizer_that_splits_otherwise_has_another_fingerprint(trained):
    backend = tokenizers.Tokenizer.from_file(trained[0])
    backend.normalizer = normalizers.Lowercase()
    assert Tokenizer(backend).fingerprint != load_tokenizer(trained[0]).fingerprint


def test_documents_end_with_a_special_token_and_unknown_words_are_counted(run, tmp_path, caplog):
    words = ["<s>", "</s>", "red"]
    path = word_tokenizer(tmp_path / "t.json", ["<pad>", "<eos>"], words)
    assert ids_of(run("a.txt", b"red </s> wolf", path)) == [4, 3, 5, 1]
    assert "1 of the tokens are the unknown token" in caplog.text
    word_tokenizer(tmp_path / "t.json", ["<pad>", "<stop>"], words)
    with pytest.raises(UserError, match=r"--eos-id.*1 '<stop>'"):
        run("a.txt", b"red", path)
    run("a.txt", b"red", path, eos_id=4)
    assert "'red', which is an ordinary token" in caplog.text


def test_the_folders_settings_name_the_eos(run, tmp_path):
    word_tokenizer(tmp_path / "t/tokenizer.json", [EOS, "<|im_end|>"])
    (tmp_path / "t/tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    assert ids_of(run("a.txt", b"red", str(tmp_path / "t"))) == [2, 1]


def test_a_large_vocabulary_takes_32_bits_and_may_need_its_eos_named(run, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}))
    words.save(path := str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="--eos-id"):
        run("a.txt", b"w69999", path)
    assert ids_of(run("a.txt", b"w69999", path, eos_id=7)) == [69_999, 7]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "w9"}}')
    assert ids_of(run("a.txt", b"w69999", str(tmp_path))) == [69_999, 9]


def test_the_bytes_backend_agrees_with_the_bytes():
    tokenizer = load_tokenizer("bytes")
    text = "".join(map(chr, [*range(2100), 0xFFFD, 0x1F600]))
    assert tokenizer.backend.encode(text).ids == tokenizer.encode_batch([text])[0]
    assert tokenizer.decode([*text.encode(), 256]) == f"{text}<|endoftext|>"
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.pad_id) == (258, 256, 257)


def test_packaged_names_come_from_the_hub(trained, monkeypatch):
    asked = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    path = Path(trained[0])
    snapshot = SimpleNamespace(file=lambda name: path, optional=lambda name: None)
    monkeypatch.setattr(hub.Snapshot, "of", lambda *a: asked.append(a) or snapshot)
    assert (
        load_tokenizer("tokenizers/allenai_dolma2.json").vocab_size == trained[1].get_vocab_size()
    )
    assert asked[0] == ("allenai/dolma2-tokenizer", "tokenizer.json")


def test_a_bad_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"no tokenizer file at absent\.json"):
        load_tokenizer("absent.json")
    (tmp_path / "t.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"Cannot load the tokenizer .*t\.json"):
        load_tokenizer(str(tmp_path / "t.json"))
    os.truncate(tmp_path / "t.json", 1 << 30)
    with pytest.raises(ConfigError, match="too many for a tokenizer"):
        load_tokenizer(str(tmp_path / "t.json"))


def test_an_ordinary_token_of_a_usual_name_is_the_eos_if_no_special_one_may_be(tmp_path):
    for special, expected in (("[UNK]", 1), ("<|im_end|>", None)):
        assert (
            load_tokenizer(word_tokenizer(tmp_path / "t.json", [special], [EOS])).eos_id == expected
        )
