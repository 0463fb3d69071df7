"""Megatron's and datatrove's files, read as they are."""

import os
import random
from pathlib import Path

import pytest

from olmo_resume.data import record
from olmo_resume.errors import DataError, StorageError
from olmo_resume.storage.retry import TIMEOUT_VARIABLE
from tests.data.documents import (
    documents_in,
    random_chats,
    write_datatrove,
    write_megatron,
    write_prepared,
)
from tests.data.helpers import EOS, damage, dataset, surveyed, write
from tests.data.servers import Handler, serving

# The first holds an EOS, and the second has none.
DOCUMENTS = [[2, 3, EOS, 4, EOS], [5, 6, 7], [8, 9, 10, 11, 12, 13, 14, EOS]]
SENTENCES = [[DOCUMENTS[0][:2], DOCUMENTS[0][2:]], [DOCUMENTS[1]], [], [DOCUMENTS[2]]]


def packed_documents(paths):
    data = dataset(paths, packing=True)
    return sorted(ids for ids, _ in documents_in(data.read(range(len(data)))))


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
@pytest.mark.parametrize("endings", [[""], [".bin"], [".idx"], [".bin", ".idx"]])
def test_megatrons_files_are_read_by_any_of_their_names(tmp_path, dtype, endings):
    prefix = write_megatron(tmp_path / "web.v1_text_document", SENTENCES, dtype)
    paths = [prefix + ending for ending in endings]
    assert packed_documents(paths) == DOCUMENTS
    batch = dataset(paths, generate_doc_lengths=True).read([0, 1])
    assert batch.input_ids.flatten().tolist() == [each for ids in DOCUMENTS for each in ids]
    assert batch.doc_lens.tolist() == [[5, 3], [8, 0]]


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_datatroves_files_give_their_type_their_documents_and_their_mask(tmp_path, dtype):
    masks = [[token % 2 for token in ids] for ids in DOCUMENTS]
    path = write_datatrove(tmp_path / "000.ds", DOCUMENTS, masks, dtype)
    found = documents_in(dataset([path], packing=True).read([0, 1]))
    assert sorted(found) == list(zip(DOCUMENTS, [[3], [7], [9, 11, 13]], strict=True))


def test_a_bin_file_with_another_programs_index_is_read_raw(tmp_path):
    (tmp_path / "a.idx").write_bytes(b"something else")
    assert surveyed([write(tmp_path / "a.bin", range(2, 18), "uint16")]).instances == 2


def test_side_files_are_found_beside_a_url(tmp_path):
    paths = [
        write_megatron(tmp_path / "a", SENTENCES, "int32"),
        write_datatrove(tmp_path / "b.ds", DOCUMENTS, dtype="uint32"),
        write_prepared(tmp_path / "c", *random_chats(9, longest=8)),
    ]
    with serving() as server:
        files = (each for each in tmp_path.rglob("*") if each.is_file())
        server.files |= {f"/{each.relative_to(tmp_path)}": each.read_bytes() for each in files}
        urls = [f"{server.url}/{Path(path).relative_to(tmp_path)}?key=secret" for path in paths]
        here, there = dataset(paths), dataset(urls)
        assert there.read(range(len(here))).digest == here.read(range(len(here))).digest
        assert "secret" not in str(surveyed(urls).to_json())


@pytest.mark.parametrize("query", ["", "?signature=secret"])
@pytest.mark.parametrize("answer", [404, 403, 401, 500, b"\n<!DOCTYPE html>", b'{"job": '])
def test_only_a_server_that_has_or_gives_no_record_lets_parts_train_without_it(
    tmp_path, monkeypatch, caplog, answer, query
):
    class Answering(Handler):
        def serve(self, content):
            if record.FILE not in self.path:
                return super().serve(content)
            return self.reply(answer) if isinstance(answer, int) else super().serve(answer)

    monkeypatch.setenv(TIMEOUT_VARIABLE, "0.3" if answer == 500 else "60")
    part = Path(write_prepared(tmp_path, *random_chats(9, longest=8)))
    with serving(Answering) as server:
        server.files[f"/{part.name}"] = part.read_bytes()
        url = f"{server.url}/{part.name}{query}"
        if answer in (500, b'{"job": ') or (answer == 401 and not query):
            with pytest.raises((StorageError, DataError), match=r"record\.json") as refusal:
                record.find_listings([url])
            assert "secret" not in str(refusal.value)
        else:
            assert record.find_listings([url]) == [None]
            assert ("Going on without" in caplog.text) == (answer != 404)
    assert "secret" not in caplog.text


def test_tokens_that_disagree_with_their_index_are_refused(tmp_path):
    write_megatron(tmp_path / "a", SENTENCES)
    for path in (tmp_path / "a.bin", write_datatrove(tmp_path / "b.ds", DOCUMENTS)):
        os.truncate(path, 30)
        with pytest.raises(DataError, match="30 bytes, which are not the 16 tokens"):
            surveyed([path])
    os.remove(tmp_path / "a.bin")
    with pytest.raises(DataError, match=r"a\.bin does not exist"):
        surveyed([tmp_path / "a"])


def test_a_damaged_index_is_refused_or_still_gives_every_token_once(tmp_path):
    choose, tokens = random.Random(0), sorted(each for ids in DOCUMENTS for each in ids)
    write_megatron(tmp_path / "a", SENTENCES)
    write_datatrove(tmp_path / "b.ds", DOCUMENTS)
    for name, index in (("a", tmp_path / "a.idx"), ("b.ds", tmp_path / "b.ds.index")):
        whole, refusals = index.read_bytes(), 0
        for _ in range(150):
            index.write_bytes(damage(whole, choose))
            try:
                found = packed_documents([tmp_path / name])
            except DataError:
                refusals += 1
            else:
                assert sorted(each for ids in found for each in ids) == tokens
        assert refusals > 100
