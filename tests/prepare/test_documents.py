"""What `prepare` reads, and what it refuses."""

import bz2
import gzip
import json
import lzma
import os
import random
import re
import sys
import threading

import numpy as np
import pyarrow
import pytest

from olmo_resume.commands.main import main
from olmo_resume.commands.prepare import documents, json_files, pieces, prepare, task
from olmo_resume.errors import DataError, UserError
from tests.data.helpers import damage
from tests.prepare.helpers import as_jsonl, as_table, byte_ids, ids_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = ["First café.\nSecond line", "日本語 \U0001f600 a\u2028b", "Third"]
JSONL = as_jsonl(TEXTS)
PLAIN = "One café\n\nTwo\nThree\n"
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd.compress(text.encode()),
    "zstd-frames": lambda text: b"".join(zstd.compress(c.encode()) for c in text),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "bz2": lambda text: bz2.compress(text.encode()),
    "bz2-streams": lambda text: bz2.compress(text[:9].encode()) + bz2.compress(text[9:].encode()),
}
LZ4 = pyarrow.compress(JSONL.encode(), "lz4", asbytes=True)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123456789\n"


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(run, form):
    assert ids_of(run("a.jsonl", SAVED_AS[form](JSONL))) == byte_ids(TEXTS)
    assert ids_of(run("no-suffix", SAVED_AS[form](JSONL))) == byte_ids(TEXTS)
    assert ids_of(run("a.txt", SAVED_AS[form](PLAIN))) == byte_ids([PLAIN.strip()])


def test_json_texts_are_stripped_and_empty_ones_skipped(run):
    lines = b'{"body": " a "}\n\n{"body": " "}\n\xef\xbb\xbf{"body": "\\ud83d\\ude00"}'
    assert ids_of(run("a.json", lines, text_field="body")) == byte_ids(["a", "\U0001f600"])


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_json_is_read_however_its_records_are_laid_out(run, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    records = [{"n": [-1.5e3, True], "text": text} for text in (TEXTS[0], None, *TEXTS[1:])]
    for content in (
        json.dumps(records),
        json.dumps(records, indent=2, ensure_ascii=False),
        f"{json.dumps(records[:1])}\n\ufeff{json.dumps(records[1:])}[]",
        "\n".join(json.dumps(record, indent=1) for record in records),
        "\n".join(map(json.dumps, records)),
    ):
        for name in ("a.json", "no-suffix"):
            prepared = run(name, content.encode("utf-8-sig"))
            assert (ids_of(prepared), prepared.read[0].empty) == (byte_ids(TEXTS), 1)


@pytest.mark.parametrize(
    ("above", "mark", "title_lines"),
    [
        ("sep=,\n", ",", 0),
        ("sep=|\n", "|", 0),
        ("Our texts\n", ";", 1),
        ("Our texts,\nMarch,\n", ",", 2),
        ("sep=,\nTexts, in March\n\n", ",", 1),
    ],
)
def test_what_a_spreadsheet_puts_above_the_header_is_passed_over(run, above, mark, title_lines):
    prepared = run("a.csv", f"{above}id{mark}text\n1{mark}a\n".encode("utf-8-sig"))
    assert (ids_of(prepared), prepared.read[0].title_lines) == (byte_ids("a"), title_lines)


@pytest.mark.parametrize("form", ["parquet", "arrow", "stream"])
@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_a_column_of_a_table_is_read_and_its_empty_rows_counted(run, caplog, form, kind):
    values = pyarrow.array([TEXTS[0], None, *TEXTS[1:], " "])
    values = values.dictionary_encode() if kind == "dictionary" else values.cast(kind)
    content = as_table(form, values, "body")
    for name, saved in (("a", content), ("a.gz", gzip.compress(content))):
        prepared = run(name, saved, text_field="body")
        assert (ids_of(prepared), prepared.read[0].empty) == (byte_ids(TEXTS), 2)
    assert "2 record(s) with no text were left out" in caplog.text


def test_lz4_brotli_csv_and_a_pipe_are_read(run, tmp_path):
    brotli = pyarrow.compress(JSONL.encode(), "brotli", asbytes=True)
    assert ids_of(run("a.jsonl.br", brotli)) == byte_ids(TEXTS)
    assert ids_of(run("a.jsonl.lz4", LZ4)) == byte_ids(TEXTS)
    for mark in ",;\t":
        table = f'ID{mark}Text\r\n1{mark}"a{mark}""b""\nc"\r\n \r\n\r\n2{mark}é\r\n'
        prepared = run("a.csv", table.encode("utf-8-sig"))
        assert ids_of(prepared) == byte_ids([f'a{mark}"b"\nc', "é"])
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[as_table("parquet", TEXTS)]).start()
    assert ids_of(prepare([pipe], "bytes", tmp_path / "piped")) == byte_ids(TEXTS)


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_text_in_pieces_equals_text_read_whole(run, monkeypatch, split):
    monkeypatch.setattr(documents, "BLOCK", 8)
    monkeypatch.setattr(pieces, "PIECE", 8)
    monkeypatch.setattr(task, "GROUP_CHARACTERS", 300)
    separator = {"file": "\0", "paragraph": r"\n[^\S\n]*\n", "line": "\n"}[split]
    for seed in range(8):
        text = "".join(random.Random(seed).choices(["a", "bé", " ", "\n", "c" * 20], k=400))
        expected = [part.strip() for part in re.split(separator, text) if part.strip()]
        prepared = run("a.txt", text.encode(), split=split)
        assert (ids_of(prepared), prepared.documents) == (byte_ids(expected), len(expected))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3 has no \"text\".*'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": 3}', "line 1.*not a string"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1.*twice"),
        ("a.json", b'["a"]', "record 1 .line 1. is not a JSON object"),
        ("a.json", b'[\n {"text": "a"},\n', "line 3 is not valid JSON.*truncated"),
        ("a.json", b'[\n {"text": "a"},\n {text}\n]', "line 3 is not valid JSON"),
        ("a.json", b'[\n{"text": "' + b"a" * 300_000, "line 2 is longer than the limit"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1.*surrogate"),
        ("a.jsonl", b'\n{"text": "caf\xe9"}', "line 2.*--encoding"),
        ("a.jsonl", b"[" * 50_000, "line 1.*nested"),
        ("a.jsonl", b'\n{"text": "' + b"a" * 100_000, "line 2 is longer than the limit"),
        ("a.txt", b"a\nb\ncaf\xe9", "line 3.*--encoding"),
        ("a.npy", np.arange(100, dtype="uint16").tobytes(), "binary"),
        ("a.txt", b" \n", "no text"),
        ("a.jsonl", b"", "no text"),
        ("tokens", np.arange(1, 100, dtype="uint16").tobytes(), "binary"),
        ("a.gz", gzip.compress(JSONL.encode())[:-9], "truncated"),
        ("a.zst", zstd.compress(JSONL.encode())[:-1], "truncated"),
        ("a.xz", SAVED_AS["xz"](JSONL)[:-1], "truncated"),
        ("a.bz2", SAVED_AS["bz2"](JSONL)[:-5], "truncated"),
        ("a.lz4", LZ4[:-2], "truncated"),
        ("a.jsonl.gz", JSONL.encode(), "not what its name says.*rename it"),
        *((f"a.{end}", b"", "is empty") for end in ("gz", "parquet", "arrow")),
        ("a.parquet", as_table("parquet", TEXTS)[:-20], "truncated"),
        ("a.arrow", as_table("arrow", TEXTS)[:-20], "truncated"),
        ("a.arrow", as_table("stream", TEXTS)[:-8], "truncated"),
        ("a.parquet", as_table("parquet", TEXTS, "body"), "no column.*'body'.*--text-field"),
        ("a.parquet", as_table("parquet", [1, 2]), "row 1.*holds 1, which is not a string"),
        ("a.arrow", as_table("stream", [["a"]]), "row 1.*which is not a string"),
        ("a.parquet", as_table("parquet", pyarrow.array([], "string")), "no text"),
        ("a.parquet", b"<html>Not found</html>", "is not Parquet"),
        ("a.parquet", POINTER, "Git LFS pointer.*git lfs pull"),
        ("a.txt", POINTER, "Git LFS pointer"),
        ("a.txt", b"/annex/objects/SHA256E-s12--00.txt", "git annex get"),
        ("a.zip", b"PK\x03\x04\x14\0", "zip archive.*unzip"),
        ("a.csv", b"id,body\n1,a", "no one column.*--text-field"),
        ("a.csv", b"id,body\n1,a\n2,text\n3,b", "no one column.*--text-field"),
        ("a.csv", b'id,text\n1,a\n2,"b', "line 3 is not valid CSV"),
        ("a.csv", b"id,text\n1,a, b", "line 2 is not valid CSV"),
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


def test_a_byte_order_mark_counts_before_the_named_encoding(run):
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert ids_of(run("a.txt", "café".encode(marked), encoding="cp1252")) == byte_ids(["café"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "café"), ("a.jsonl", '{"text": "café"}'), ("a.csv", "text\ncafé")]
)
def test_utf_16_with_no_mark_is_read_once_it_is_named(run, name, text, encoding):
    with pytest.raises(DataError, match=f"--encoding .*{encoding}"):
        run(name, text.encode(encoding))
    assert ids_of(run(name, text.encode(encoding), encoding=encoding)) == byte_ids(["café"])


def test_zstd_of_long_mode_and_of_pzstd_is_read(run):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    long_mode = compressor.compress(JSONL.encode()) + compressor.flush()
    skippable_frame = b"\x50\x2a\x4d\x18\4\0\0\0size"
    assert ids_of(run("a.jsonl.zst", skippable_frame + long_mode)) == byte_ids(TEXTS)


@pytest.mark.parametrize("form", ["gzip", "zstd", "xz", "bz2"])
def test_a_later_stream_that_is_cut_or_damaged_is_not_taken_for_the_end(tmp_path, form):
    path, stream = tmp_path / "a", SAVED_AS[form](JSONL)
    cut = [stream[:size] for size in range(1, len(stream))]
    for second in [*cut, b"?" + stream[1:]]:
        path.write_bytes(stream + second)
        with pytest.raises(DataError, match="damaged or truncated"):
            read_whole(path)


def read_whole(path):
    fragments = documents.read_fragments(path, documents.ReadOptions(), documents.FileRead(""))
    return [fragment.text.encode() for fragment in fragments]


@pytest.mark.parametrize("form", ["plain", "utf-16", "utf-32", "gzip", "zstd", "xz", "bz2"])
def test_damaged_input_gives_clear_errors(tmp_path, form):
    draw, refused = random.Random(0), 0
    for name, text in [("a.jsonl", JSONL), ("a.txt", PLAIN)] * 75:
        (tmp_path / name).write_bytes(damage(SAVED_AS[form](text), draw))
        try:
            read_whole(tmp_path / name)
        except DataError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("form", ["parquet", "arrow", "stream"])
def test_a_table_cut_anywhere_is_refused_and_damage_gives_clear_errors(tmp_path, form):
    content, draw = as_table(form, TEXTS), random.Random(0)
    path = tmp_path / "a.arrow"
    for size in range(0, len(content), 4):
        path.write_bytes(content[:size])
        with pytest.raises(DataError):
            read_whole(path)
    refused = 0
    for _ in range(150):
        path.write_bytes(damage(content, draw))
        try:
            read_whole(path)
        except DataError:
            refused += 1
    assert refused > 50


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (
            {"data/train-00000-of-00002.parquet": "a", "data/train-00001-of-00002.parquet": "b"},
            ["README.md", ".gitattributes", "load.py", "data/test-00000-of-00001.parquet"],
        ),
        (
            {"train/data-00000-of-00001.arrow": "a"},
            ["dataset_dict.json", "train/state.json", "validation/data-00000-of-00001.arrow"],
        ),
        ({"a.jsonl": "a", "b/c.jsonl": "b"}, ["README.md", "LICENSE", "logo.png", "a.jsonl.md5"]),
        ({"notes.md": "a", "test.txt": "b"}, ["README.txt"]),
    ],
    ids=["hub", "save_to_disk", "jsonl", "plain"],
)
def test_a_dataset_folder_gives_its_data_and_every_file_is_listed(tmp_path, capsys, read, left_out):
    def content(name, text):
        if name.endswith((".parquet", ".arrow")):
            return as_table("parquet" if name.endswith("t") else "stream", [text])
        return (as_jsonl([text]) if name.endswith(".jsonl") else text).encode()

    folder, files = tmp_path / "set", read | dict.fromkeys(left_out, "not this")
    fill(folder, {name: content(name, text) for name, text in files.items()})
    assert main(["prepare", str(folder), "--tokenizer=bytes", f"--output={tmp_path / 'out'}"]) == 0
    found = np.fromfile(tmp_path / "out/part-00000.npy", "uint16").tolist()
    assert found == byte_ids(read.values())
    listing = capsys.readouterr().out
    assert all(f"# Read {folder / name} as " in listing for name in read)
    assert all(f"# Left out {folder / name}: " in listing for name in left_out)


def test_a_dataset_of_csv_files_gives_its_column(tmp_path):
    files = {"README.md": b"---\nlicense: mit", "train.csv": b"id,text\n1,a", "NOTES.md": b"b"}
    fill(tmp_path / "set", files)
    assert ids_of(prepare([tmp_path / "set"], "bytes", tmp_path / "out")) == byte_ids(["a"])


@pytest.mark.parametrize("split", ["file", "line"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ncontext,Body\n1,"a, b"'),
        ("a.tsv", "id\tbody\n1\ta, b"),
        ("a", '{"body": "a, b"}'),
    ],
)
def test_records_are_never_read_as_plain_text(run, name, content, split):
    with pytest.raises(DataError, match="--text-field"):
        run(name, content.encode(), split=split)
    assert ids_of(run(name, content.encode(), split=split, text_field="body")) == byte_ids(["a, b"])


def test_text_that_only_resembles_another_kind_of_file_is_read(tmp_path, caplog):
    texts = {
        "b.txt": '{"body": "c"}',
        "c.md": "c",
        "citation-12.txt": "d",
        "notice_2020.txt": "e",
        "train.br": "demat",
        "x.txt": "x" * 256 + "mustar a b",
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {"README.md": b"# Notes", "y.jsonl": b"", "z.jsonl": JSONL.encode()}
    fill(tmp_path / "set", files)
    prepared = prepare([tmp_path / "set"], "bytes", tmp_path / "out")
    assert ids_of(prepared) == byte_ids([*texts.values(), *TEXTS])
    assert "y.jsonl', hold no text" in caplog.text


def test_a_pointer_in_a_folder_stops_it_before_any_work_unless_it_is_excluded(tmp_path, caplog):
    folder, pointer = tmp_path / "set", "train-1-of-2.parquet"
    fill(folder, {"README.md": b"# Set", "train-0-of-2.jsonl": JSONL.encode(), pointer: POINTER})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DataError, match=f"{pointer} is a"):
        patch.delattr(task.Task, "_groups")
        prepare([folder], "bytes", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]
    prepared = prepare([folder], "bytes", tmp_path / "out", exclude=["*.parquet", "*.csv"])
    assert ids_of(prepared) == byte_ids(TEXTS)
    assert "'*.csv' matches no file" in caplog.text


@pytest.mark.parametrize("first", [0, 1])
def test_a_dataset_that_lacks_a_shard_is_refused_unless_that_is_meant(tmp_path, capsys, first):
    folder, line = tmp_path / "set", as_jsonl(["a"]).encode()
    names = [f"train-{n:05d}-of-00008.jsonl" for n in range(first, first + 8) if n != 3]
    lacking = folder / "train-00003-of-00008.jsonl"
    others = ["README.md", f"{lacking.name}.md5", "test-00000-of-00002.jsonl"]
    fill(folder, dict.fromkeys([*names, *others], line))
    for inputs in ([folder], [folder / name for name in names]):
        with pytest.raises(DataError, match=f"Only 7 of the 8 .* {lacking.stem} is missing"):
            prepare(inputs, "bytes", tmp_path / "out")
    lacking.touch()
    command = ["prepare", str(folder), "--tokenizer=bytes", f"--output={tmp_path / 'out'}"]
    assert main(command) == 2 and "--allow-missing-shards" in capsys.readouterr().err
    assert main([*command, "--allow-missing-shards"]) == 0
    assert prepare([folder / names[0]], "bytes", tmp_path / "one").documents == 1
    assert prepare([folder], "bytes", tmp_path / "less", exclude=[lacking.name]).documents == 7
    fill(tmp_path / "rest", {lacking.name: line})
    lacking.unlink()
    assert prepare([folder, tmp_path / "rest"], "bytes", tmp_path / "all").documents == 8


def test_a_file_that_a_folder_gives_again_is_read_once(tmp_path):
    fill(folder := tmp_path / "set", {"a.txt": b"a", "b.txt": b"b"})
    (folder / "c.txt").symlink_to("a.txt")
    prepared = prepare([folder, folder / "b.txt"], "bytes", tmp_path / "out")
    assert ids_of(prepared) == byte_ids("ab")


def test_a_validation_share_that_holds_nothing_out_is_refused(run):
    with pytest.raises(DataError, match="Raise --validation"):
        run("a.jsonl", JSONL.encode(), validation=1e-9)
    assert run("a.jsonl", as_jsonl("abcdefghijkl").encode(), validation=0.5).validation_documents


def test_a_file_that_grows_while_it_is_read_is_refused(run, tmp_path, monkeypatch):
    def append(*_):
        with (tmp_path / "a.txt").open("a") as file:
            file.write("more")

    monkeypatch.setattr(documents, "check_decoded", lambda text, *_: text == "a" and append())
    with pytest.raises(DataError, match="changed while it was read"):
        run("a.txt", b"a")
