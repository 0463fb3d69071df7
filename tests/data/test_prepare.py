import errno
import gzip
import json
import random
import re

import numpy as np
import pytest
import tokenizers
import zstandard

from olmo_resume.cli.main import main
from olmo_resume.config import load_config
from olmo_resume.data import documents
from olmo_resume.data.dataset import survey
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import ConfigError, DataError, StorageError, UserError
from olmo_resume.tools import prepare as prepare_module
from olmo_resume.tools.prepare import prepare
from tests.data.helpers import damage

TEXTS = ["First café.\nSecond line", "日本語 \U0001f600 a\u2028b", "Third"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PLAIN = "One café\n\nTwo\nThree\n"
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "zstd-frames": lambda text: b"".join(zstandard.compress(c.encode()) for c in text),
}


def byte_ids(texts):
    return [token for text in texts for token in [*text.encode(), 256]]


def ids_of(prepared):
    return np.concatenate([np.fromfile(path, prepared.dtype) for path in prepared.paths]).tolist()


@pytest.fixture
def run(tmp_path):
    def run(name, content, tokenizer="bytes", **options):
        (tmp_path / name).write_bytes(content)
        return prepare([tmp_path / name], tokenizer, tmp_path / "out", overwrite=True, **options)

    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A small byte-level BPE, saved with the truncation that many published ones carry."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([random.__doc__], 400, 1, False, ["<|endoftext|>"])
    backend.enable_truncation(4)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    backend.save(str(path))
    backend.no_truncation()
    return str(path), backend


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(run, form):
    assert ids_of(run("a.jsonl", SAVED_AS[form](JSONL))) == byte_ids(TEXTS)
    assert ids_of(run("no-suffix", SAVED_AS[form](JSONL))) == byte_ids(TEXTS)
    assert ids_of(run("a.txt", SAVED_AS[form](PLAIN))) == byte_ids([PLAIN.strip()])


def test_json_texts_are_stripped_and_empty_ones_skipped(run):
    lines = b'{"body": " a "}\n\n{"body": " "}\n\xef\xbb\xbf{"body": "\\ud83d\\ude00"}'
    assert ids_of(run("a.json", lines, text_field="body")) == byte_ids(["a", "\U0001f600"])


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_text_in_pieces_equals_text_read_whole(run, monkeypatch, split):
    monkeypatch.setattr(documents, "PIECE", 8)
    monkeypatch.setattr(prepare_module, "_GROUP_CHARACTERS", 300)
    separator = {"file": "\0", "paragraph": r"\n[^\S\n]*\n", "line": "\n"}[split]
    for seed in range(25):
        text = "".join(random.Random(seed).choices(["a", "bé", " ", "\n", "c" * 20], k=120))
        expected = [part.strip() for part in re.split(separator, text) if part.strip()]
        prepared = run("a.txt", text.encode(), split=split)
        assert (ids_of(prepared), prepared.documents) == (byte_ids(expected), len(expected))


def test_a_real_tokenizer_gives_its_own_ids_across_pieces_and_parts(run, trained, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 200)
    monkeypatch.setattr(prepare_module, "_GROUP_CHARACTERS", 500)
    text = (random.__doc__ * 5).strip()
    prepared = run("a.txt", text.encode(), trained[0], part_tokens=1000)
    assert ids_of(prepared) == [*trained[1].encode(text).ids, 0]
    assert [path.name for path in prepared.paths[:2]] == ["part-00000.npy", "part-00001.npy"]
    assert {path.stat().st_size for path in prepared.paths[:-1]} == {2000}
    assert load_tokenizer(trained[0]).decode(ids_of(prepared)) == f"{text}<|endoftext|>"


def test_a_large_vocabulary_takes_32_bits_and_may_need_its_eos_named(run, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}))
    words.save(path := str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="--eos-id"):
        run("a.txt", b"w69999", path)
    assert ids_of(run("a.txt", b"w69999", path, eos_id=7)) == [69_999, 7]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "w9"}}')
    assert ids_of(run("a.txt", b"w69999", str(tmp_path))) == [69_999, 9]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3 has no \"text\".*'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": null}', "line 1.*not a string"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1.*twice"),
        ("a.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1.*surrogate"),
        ("a.jsonl", b'\n{"text": "caf\xe9"}', "line 2.*--encoding"),
        ("a.jsonl", b"[" * 50_000, "line 1.*nested"),
        ("a.jsonl", b'\n{"text": "' + b"a" * 100_000, "line 2 is longer than the limit"),
        ("a.txt", b"a\nb\ncaf\xe9", "line 3.*--encoding"),
        ("a.npy", np.arange(100, dtype="uint16").tobytes(), "binary"),
        ("a.txt", b" \n", "no text"),
        ("a.gz", gzip.compress(JSONL.encode())[:-9], "truncated"),
        ("a.zst", zstandard.compress(JSONL.encode())[:-1], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(run, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(documents, "LINE_LIMIT", 60_000)
    with pytest.raises(DataError, match=message) as error:
        run(name, content)
    assert name in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_another_encoding_can_be_named(run):
    assert ids_of(run("a.txt", b"caf\xe9", encoding="cp1252")) == byte_ids(["café"])
    with pytest.raises(UserError, match="no encoding 'zip'"):
        run("a.txt", b"a", encoding="zip")


@pytest.mark.parametrize("form", ["plain", "utf-16", "utf-32", "gzip", "zstd"])
def test_damaged_input_gives_clear_errors(tmp_path, form):
    draw, refused = random.Random(0), 0
    for name, text in [("a.jsonl", JSONL), ("a.txt", PLAIN)] * 150:
        (tmp_path / name).write_bytes(damage(SAVED_AS[form](text), draw))
        try:
            for piece in documents.read_pieces(tmp_path / name, documents.ReadOptions()):
                piece.text.encode()
        except DataError:
            refused += 1
    assert refused > 100


def test_existing_parts_survive_a_refusal_and_a_full_disk(run, tmp_path, monkeypatch):
    old = run("a.txt", b"abcdef", part_tokens=2)
    with pytest.raises(UserError, match="--overwrite"):
        prepare([tmp_path / "a.txt"], "bytes", tmp_path / "out")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("os.fsync", full)
        run("a.txt", b"x")
    assert ids_of(old) == byte_ids(["abcdef"])
    assert run("a.txt", b"x").paths == list((tmp_path / "out").iterdir())


def test_a_killed_attempt_is_cleared_and_a_live_one_respected(run, tmp_path):
    (tmp_path / ".out.prepare").mkdir()
    (tmp_path / ".out.prepare/part-00000.npy").write_bytes(b"stale!")
    assert ids_of(run("a.txt", b"x")) == byte_ids(["x"])
    with prepare_module._staged(tmp_path / "out"), pytest.raises(UserError, match="Another"):
        run("a.txt", b"y")


def test_the_command_prints_a_config_that_fits_its_files(tmp_path, capsys):
    folder = tmp_path / "my téxt"
    for name in ("b/2.txt", "a.txt", ".git/x"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    command = ["prepare", str(folder), "--tokenizer", "bytes", "--output", str(folder / "${x}")]
    assert main(command) == main([*command, "--overwrite"]) == 0
    (tmp_path / "c.yaml").write_text("# Wrote" + capsys.readouterr().out.split("# Wrote")[-1])
    config = load_config(tmp_path / "c.yaml", ["model.max_sequence_length=2"])
    assert np.fromfile(config.data.paths[0], "uint16").tolist() == byte_ids(["a.txt", "b/2.txt"])
    assert survey(config.data, config.model)["instances"] == 7
    assert main(command) == 2


def test_the_bytes_backend_agrees_with_the_bytes():
    tokenizer = load_tokenizer("bytes")
    text = "".join(map(chr, [*range(2100), 0xFFFD, 0x1F600]))
    assert tokenizer.backend.encode(text).ids == tokenizer.encode_batch([text])[0]
    assert tokenizer.decode([*text.encode(), 256]) == f"{text}<|endoftext|>"
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.pad_id) == (258, 256, 257)


def test_packaged_names_come_from_the_hub(trained, monkeypatch):
    asked = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or trained[0])
    assert load_tokenizer("tokenizers/allenai_dolma2.json").vocab_size == 400
    assert asked[0] == ("allenai/dolma2-tokenizer", "tokenizer.json")


def test_a_bad_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"no tokenizer file at absent\.json"):
        load_tokenizer("absent.json")
    (tmp_path / "t.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"Cannot load the tokenizer .*t\.json"):
        load_tokenizer(str(tmp_path / "t.json"))
