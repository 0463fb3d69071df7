"""Headers, files that hold no ids, and files that disagree with their record or the config."""

import gzip
import io
import lzma
import os
import pickle
import struct
import tarfile

import pytest

from olmo_resume.checkpoint.source import Description
from olmo_resume.commands.prepare import prepare
from olmo_resume.compat.olmo.writer import limits_in_olmo
from olmo_resume.config import DataConfig, config_from_dict
from olmo_resume.data import checks
from olmo_resume.data.dataset import index_data
from olmo_resume.errors import DataError
from tests.data.helpers import EOS, dataset, model, surveyed, tokens, with_a_header, write
from tests.data.servers import serving
from tests.prepare.helpers import as_jsonl, as_table, word_tokenizer

TEXT = as_jsonl(f"Line {n}: the red fox runs past the old mill." for n in range(60))


@pytest.mark.parametrize("form", ["llm.c", "llm.c wide", "litgpt", "litgpt wide"])
def test_a_header_is_read_as_it_says(tmp_path, form):
    (path := tmp_path / "a.bin").write_bytes(content := with_a_header(form, tokens(80)))
    data = dataset([path])
    assert data.read(range(len(data))).input_ids.ravel().tolist() == tokens(80).tolist()
    path.write_bytes(content[:-4])
    with pytest.raises(DataError, match=r"a\.bin.*header promises.*truncated"):
        surveyed([path])


def test_an_export_for_olmo_warns_that_olmo_reads_headers_as_tokens(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(with_a_header("llm.c", tokens(80)))
    saved = Description(None, None, {}, surveyed([path]).to_json())
    assert f"header of {path}" in " ".join(limits_in_olmo(saved, config_from_dict({})))


def tar_of(content):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


NO_IDS = {
    "text.jsonl": (TEXT.encode(), "is text.*olmo-resume prepare"),
    "renamed.npy": (TEXT.encode(), "is text.*olmo-resume prepare"),
    "russian": ("Рыжая лиса бежит.\n".encode() * 60, "is text"),
    "utf-16.txt": (TEXT.encode("utf-16"), "is text"),
    "utf-16": (TEXT.encode("utf-16"), "is text"),
    "pickled.npy": (pickle.dumps(tokens(80)), "is a pickle"),
    "a.jsonl.br": (b"\x1b\0\1\2" * 8, "is compressed"),
    "gzip": (gzip.compress(TEXT.encode()), "is compressed"),
    "xz": (lzma.compress(TEXT.encode(), preset=0), "is compressed"),
    "parquet": (as_table("parquet", [TEXT]), "is Parquet.*olmo-resume prepare"),
    "arrow": (as_table("stream", [TEXT]), "is Arrow"),
    "tar": (tar_of(b"ab"), "is a tar archive"),
    "chunk-0.bin": (struct.pack("<4I", 2, 16, 96, 176) + tokens(80).tobytes(), "is a LitData"),
}


@pytest.mark.parametrize("name", NO_IDS)
def test_a_file_that_holds_no_ids_is_refused_though_any_two_bytes_would_be_one(tmp_path, name):
    content, message = NO_IDS[name]
    (tmp_path / name).write_bytes(content + b"\n" * (len(content) % 2))
    with pytest.raises(DataError, match=f"{name} {message}"):
        index_data(DataConfig(paths=[str(tmp_path / name)]), model(vocab_size=1 << 16))


def test_text_is_a_token_file_for_a_model_of_bytes(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    batch = dataset([tmp_path / "a.txt"], memmap_dtype="uint8").read([0])
    assert bytes(batch.input_ids[0].tolist()) == TEXT[:8].encode()


@pytest.fixture
def made(tmp_path):
    """Makes a folder of token files, and gives the first."""

    def made(name, text=TEXT, words=("red", "fox"), **options):
        tokenizer = word_tokenizer(tmp_path / f"{name}.json", ["<|endoftext|>"], words)
        (tmp_path / "a.jsonl").write_text(text)
        return prepare([tmp_path / "a.jsonl"], tokenizer, tmp_path / name, **options).paths[0]

    return made


def test_files_of_different_tokenizers_are_refused_wherever_they_lie(tmp_path, made):
    one, same, other = made("one"), made("same"), made("other", words=["fox", "red"])
    foreign = write(tmp_path / "part-00000.npy", tokens(80))
    assert surveyed([foreign, one, same]).tokenizer["identifier"].endswith("one.json")
    (link := tmp_path / "link").symlink_to(other)
    with serving() as server:
        server.files |= {
            f"/{p.relative_to(tmp_path)}": p.read_bytes()
            for p in [other, other.parent / ".prepared/record.json"]
        }
        for place in (other, link, f"{server.url}/other/{other.name}?key=1"):
            with pytest.raises(DataError, match=r"one\.json, and .* with .*other\.json"):
                surveyed([one, foreign, place])


def test_a_part_that_is_not_as_recorded_is_refused(made):
    path = made("one")
    with pytest.raises(DataError, match="Set memmap_dtype to uint16"):
        surveyed([path], memmap_dtype="uint8")
    os.truncate(path, 2000)
    with pytest.raises(DataError, match=r"has grown.*remove .*record\.json"):
        surveyed([path])
    os.truncate(path, 100)
    with pytest.raises(DataError, match=r"holds 50 tokens, but `prepare` wrote 660"):
        surveyed([path])
    (path.parent / ".prepared/record.json").write_text("{")
    with pytest.raises(DataError, match=r"record\.json is damaged"):
        surveyed([path])
    (path.parent / ".prepared/record.json").unlink()
    assert surveyed([path]).instances == 6


def warnings_of(paths, settings=(), **data_settings):
    data, shape = DataConfig(paths=list(map(str, paths)), **data_settings), model(**dict(settings))
    return "\n".join(checks.against_settings(index_data(data, shape), data, shape, "data"))


def test_settings_that_do_not_suit_the_data_are_named(tmp_path, made):
    plain, ended = write(tmp_path / "a", tokens(80)), write(tmp_path / "b", [EOS] * 8, "uint16")
    with pytest.raises(DataError, match="generate_doc_lengths masks nothing"):
        warnings_of([plain], generate_doc_lengths=True)
    assert warnings_of([plain]) == warnings_of([plain, ended], generate_doc_lengths=True) == ""
    path = made("one")
    assert warnings_of([path]) == ""
    assert "eos_token_id is 2, but documents end with 0" in warnings_of([path], {"eos_token_id": 2})
    with pytest.raises(DataError, match="documents end with 0"):
        warnings_of([path], {"eos_token_id": 2}, generate_doc_lengths=True)
    assert warnings_of([path], generate_doc_lengths=True) == ""
    none, every = (write(tmp_path / str(value), [value] * 80, bool) for value in (0, 1))
    assert "No target was found in 1" in warnings_of([plain] * 2, label_mask_paths=[none, every])
    longer = write(tmp_path / "longer", [1] * 83, bool)
    with pytest.raises(DataError, match="out of step"):
        warnings_of([plain], label_mask_paths=[longer])
    assert warnings_of([plain], label_mask_paths=[every]) == ""
    with pytest.raises(DataError, match="marks no token as a target"):
        warnings_of([plain], label_mask_paths=[none])


def test_the_files_of_a_mixture_get_the_same_checks(tmp_path, made):
    def mixed(first, second, **more):
        sources = {"a": {"paths": [str(first)]}, "b": {"paths": [str(second)], **more}}
        data = config_from_dict({"data": {"sources": sources}}).data
        found = index_data(data, model())
        return found, "".join(checks.against_settings(found, data, model(eos_token_id=2), "data"))

    one, other = made("one"), made("other", words=["fox", "red"])
    with pytest.raises(DataError, match="one tokenizer for both"):
        mixed(one, other)
    with pytest.raises(DataError, match="is text"):
        mixed(one, tmp_path / "a.jsonl")
    (headed := tmp_path / "a.bin").write_bytes(with_a_header("llm.c", tokens(80)))
    found, said = mixed(one, headed, label_mask_paths=[write(tmp_path / "m", [0] * 80, bool)])
    assert found.instances == 660 // 8 + 10
    assert "No target was found" in said and "documents end with 0" in said
    assert "also in the training" in next(checks.against_training(surveyed([headed]), found, "v"))


def test_a_validation_file_is_found_in_the_training_data_under_any_name(tmp_path):
    a, b, copy = (
        write(tmp_path / n, tokens(80, seed)) for n, seed in zip("abc", (0, 1, 0), strict=True)
    )
    assert not list(checks.against_training(surveyed([b]), surveyed([a]), "held"))
    (warning,) = checks.against_training(surveyed([b, copy]), surveyed([a]), "held")
    assert f"also in the training data, such as {copy} (there {a})" in warning
