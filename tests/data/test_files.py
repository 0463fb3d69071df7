import gzip
import io
import json
import os
import random
import resource
import shutil

import numpy as np
import pytest
import torch

from olmo_resume.config.sections import InstanceFilterConfig
from olmo_resume.data import identity
from olmo_resume.data.batch import BatchTotals
from olmo_resume.data.identity import differences
from olmo_resume.data.repetition import is_repetitive
from olmo_resume.errors import ConfigError, DataError, OlmoResumeError, StorageError
from tests.data.helpers import EOS, PAD, as_stored, damage, dataset, surveyed, tokens, write
from tests.deadlines import give_up_at_the_first_fault


def with_header(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_instances_run_through_the_files_and_tails_are_dropped(tmp_path, caplog):
    a, b = tokens(19), tokens(8, seed=1)
    paths = [write(tmp_path / n, ids) for n, ids in [("a", a), ("short", a[:3]), ("b", b)]]
    data = dataset([*paths, paths[0]])
    batch = data.read(range(len(data)))
    assert batch.input_ids.ravel().tolist() == [*a[:16], *b, *a[:16]]
    assert batch.labels[2].tolist() == [*b[1:], -100]
    assert batch.input_ids.dtype == batch.labels.dtype == torch.int64
    assert list(data.sources([2, 0, 1, 4]).items()) == [(paths[0], 3), (paths[2], 1)]
    assert "short, hold fewer than 8 tokens" in caplog.text


def test_datasets_are_joined_by_sorted_label(tmp_path):
    late, early = write(tmp_path / "1", tokens(8, 1)), write(tmp_path / "2", tokens(16, 2))
    data = dataset(datasets={"web": [late], "code": [early]})
    assert [data.label_of(index) for index in range(3)] == ["code", "code", "web"]
    assert data.read([2]).input_ids[0].tolist() == tokens(8, 1).tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64", ">u2"])
@pytest.mark.parametrize("shape", [(80,), (10, 8)])
def test_a_numpy_header_is_not_trained_on(tmp_path, dtype, shape):
    np.save(tmp_path / "header.npy", tokens(80).astype(dtype).reshape(shape))
    assert dataset([tmp_path / "header.npy"]).read([0, 9]).input_ids.ravel().tolist() == [
        *tokens(80)[:8],
        *tokens(80)[72:],
    ]
    raw = write(tmp_path / "raw.npy", tokens(80))
    assert differences(surveyed([raw]), surveyed([tmp_path / "header.npy"])) == []


def test_masks_documents_and_totals(tmp_path):
    ids = [[5, 6, EOS, 7, 8, 9, PAD, PAD], [EOS, 2, 3, 4, 5, 6, 7, EOS], [4] * 8]
    mask = [[1, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 1, 1], [1] * 8]
    data = dataset(
        [write(tmp_path / "a", ids, "uint16")],
        label_mask_paths=[write(tmp_path / "m", mask, bool)],
        generate_attention_mask=True,
        generate_doc_lengths=True,
        instance_filter=InstanceFilterConfig(repetition_max_count=8),
    )
    batch, no = data.read([0, 1, 2]), -100
    assert batch.labels.tolist() == [
        [no, EOS, 7, 8, 9, no, no, no],
        [2, 3, 4, no, no, 7, EOS, no],
        [no] * 8,
    ]
    assert batch.attention_mask.tolist() == [[True] * 6 + [False] * 2, [True] * 8, [True] * 8]
    assert batch.doc_lens.tolist() == [[3, 5], [1, 7], [8, 0]]
    assert batch.totals == BatchTotals(3, 1, real_tokens=22, target_tokens=9, documents=5)
    assert sum(data.read([index]).digest for index in range(3)) % 2**64 == batch.digest
    blank = data.blank(2)
    assert (
        blank.labels.eq(no).all() and blank.attention_mask.all() and blank.totals == BatchTotals()
    )
    assert blank.doc_lens.tolist() == [[8], [8]] and blank.doc_lens.dtype == batch.doc_lens.dtype


def test_the_digest_sees_the_index_each_token_and_each_mask(tmp_path):
    ids = np.array([5, 6, EOS, 7, 8, 9, 3, PAD], "uint16")
    path = write(tmp_path / "a", [ids, ids])
    mask = write(tmp_path / "m", np.arange(16) != 2)
    batches = [
        dataset([path]).read([0]),
        dataset([path]).read([1]),
        dataset([write(tmp_path / "swapped", ids[[1, 0, *range(2, 8)]])]).read([0]),
        dataset([path], label_mask_paths=[mask]).read([0]),
        dataset([path], generate_attention_mask=True).read([0]),
        dataset([path], generate_doc_lengths=True).read([0]),
    ]
    assert len({batch.digest for batch in batches}) == len(batches)


def test_the_filter_equals_olmos(golden):
    cases = json.loads((golden / "instance_filter.json").read_text())["cases"]
    assert len(cases) == 165
    for case in cases:
        rule = [case[f"repetition_{key}"] for key in ("min_period", "max_period", "max_count")]
        rows = np.array([case["tokens"], np.arange(len(case["tokens"]))])
        assert is_repetitive(rows, *rule).tolist() == [not case["kept"], False], case["name"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", None, "does not exist"),
        ("a.npy", b"", "is empty"),
        ("a.npy", with_header(tokens(0)), "is empty"),
        ("a.npy", tokens(80).tobytes()[:-1], "truncated"),
        ("a.npy", with_header(tokens(80))[:-2], "truncated"),
        ("a.npy", with_header(tokens(80))[:40], "header of .* is damaged"),
        ("a.npy", with_header(np.zeros(80)), "holds float64"),
        ("a.npy", with_header(np.array([{}] * 80)), "holds object"),
        ("a.npy", with_header(tokens(80).reshape(8, 10).T), "Fortran"),
        ("a.npy", with_header(np.arange(-1, 79)), "token id -1"),
        ("a.npy", tokens(7).tobytes(), "one instance of 8 tokens"),
        ("a.npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.json.gz", gzip.compress(b'{"text": "words"}'), "olmo-resume prepare"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as error:
        surveyed([tmp_path / name])
    assert str(tmp_path / name) in str(error.value)


def test_a_folder_or_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="is a folder"):
        surveyed([tmp_path])
    with pytest.raises(DataError, match="is empty"):
        surveyed([tmp_path / "pipe"])


@pytest.mark.parametrize("count", [800, 801, 200_000])
def test_16_bit_files_declared_as_32_bit_are_refused(tmp_path, count):
    with pytest.raises(DataError, match=r"a\.npy.*uint32.*memmap_dtype.*uint16"):
        surveyed([write(tmp_path / "a.npy", tokens(count))], memmap_dtype="uint32")


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("count", [101, 100_001])
def test_wide_files_declared_as_16_bit(tmp_path, dtype, count):
    with pytest.raises(DataError, match=f"a.npy was read as uint16.*memmap_dtype to {dtype}"):
        surveyed([write(tmp_path / "a.npy", tokens(count, dtype=dtype))])


def test_an_id_between_the_samples_is_caught_at_start_or_when_read(tmp_path, monkeypatch):
    ids = tokens(400_000)
    ids[50_003] = 1000
    path, message = write(tmp_path / "a.npy", ids), "id 1000 at position 50,003.*memmap_dtype"
    with pytest.raises(DataError, match=message):
        surveyed([path])
    monkeypatch.setattr(identity, "WHOLE_FILE_BYTES", 0)
    data = dataset([path])
    with pytest.raises(DataError, match=message):
        data.read([50_003 // 8])


def test_bad_label_masks_are_refused(tmp_path):
    path = write(tmp_path / "a", tokens(80))
    with pytest.raises(DataError, match=r"72 entries, but .* has 80"):
        surveyed([path], label_mask_paths=[write(tmp_path / "m", [1] * 72, bool)])
    with pytest.raises(DataError, match="other than 0 and 1"):
        surveyed([path], label_mask_paths=[write(tmp_path / "m", [2] * 80, "uint8")])
    with pytest.raises(ConfigError, match="names 1 files for 2"):
        surveyed([path, path], label_mask_paths=[path])


def test_damaged_files_give_clear_errors(tmp_path):
    draw, refused = random.Random(0), 0
    for _ in range(300):
        (tmp_path / "a.npy").write_bytes(damage(with_header(tokens(16)), draw))
        try:
            assert dataset([tmp_path / "a.npy"]).read([0]).input_ids.max() < 1000
        except OlmoResumeError:
            refused += 1
    assert refused > 200


def test_a_file_that_shrinks_grows_or_goes_during_the_run(tmp_path, monkeypatch):
    give_up_at_the_first_fault(monkeypatch)
    data = dataset([write(tmp_path / "a.npy", tokens(80_000))])
    data.read([9999])
    for size in (100, 170_000):
        os.truncate(tmp_path / "a.npy", size)
        with pytest.raises(StorageError, match=rf"a\.npy holds {size:,} bytes, but held 160,000"):
            data.read([9999])
    (tmp_path / "a.npy").unlink()
    with pytest.raises(StorageError, match=r"a\.npy: it has gone"):
        data.read([0])


@pytest.mark.parametrize("hashed_bytes", [0, 1 << 20], ids=["large", "modest"])
@pytest.mark.parametrize("how", ["in place", "renamed over", "with its date", "link", "mask"])
def test_a_file_replaced_by_one_of_its_size_is_not_read(tmp_path, monkeypatch, how, hashed_bytes):
    monkeypatch.setattr(identity, "WHOLE_FILE_BYTES", hashed_bytes)
    ids, link, mask = tokens(80_000), tmp_path / "link", write(tmp_path / "m", [1] * 80_000, bool)
    link.symlink_to(path := write(tmp_path / "a", ids))
    for file in (path, mask):
        os.utime(file, (1, 1))
    data = dataset([link], label_mask_paths=[mask])
    os.chmod(path, 0o600)
    assert data.read([0]).input_ids[0].tolist() == ids[:8].tolist()
    ids[50_000] ^= 1
    new = write(tmp_path / "new", ids)
    match how:
        case "in place":
            write(path, ids)
        case "mask":
            write(mask, np.arange(80_000) != 50_000)
        case "link":
            link.unlink()
            link.symlink_to(new)
        case _:
            os.utime(new, (1, 1) if how == "with its date" else None)
            os.replace(new, path)
    with pytest.raises(StorageError, match=r"/(link|m) was replaced or modified"):
        data.read([0])


def test_a_modest_file_may_be_touched_or_replaced_by_its_copy(tmp_path):
    data = dataset([path := write(tmp_path / "a", tokens(80_000))])
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    assert data.read([0]).input_ids[0].tolist() == tokens(80_000)[:8].tolist()


def test_thousands_of_files_need_few_descriptors(tmp_path):
    paths = [write(tmp_path / str(n), [n % 1000] * 8, "uint16") for n in range(3000)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    try:
        first_ids = dataset(paths).read(range(3000)).input_ids[:, 0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert first_ids.tolist() == [n % 1000 for n in range(3000)]


def test_each_change_of_the_data_is_named(tmp_path):
    a, b, c = (write(tmp_path / name, tokens(80, seed)) for seed, name in enumerate("abc"))
    before = as_stored(surveyed([a, b]))

    def changes(paths, **settings):
        now = surveyed(paths, **settings)
        assert (now.fingerprint == before.fingerprint) == (not differences(before, now))
        return "; ".join(differences(before, now))

    assert changes([shutil.copy(a, tmp_path / "moved"), f"file://{b}"]) == ""
    assert changes([a, c, b]) == f"there were 2 token files and there are 3; {c} was added"
    assert changes([b]).endswith(f"{a} was removed")
    assert changes([b, a]).startswith(f"the order changed: {b} was file 2 and is file 1")
    assert changes([a, c]) == f"{c} (was {b}) has the same length but other content"
    assert changes([a, b], length=4) == "the sequence length was 8 and is 4"
    masks = [write(tmp_path / "m", [1] * 80, bool)] * 2
    assert changes([a, b], label_mask_paths=masks).startswith(f"{a} has gained a label mask")
    write(b, tokens(96, 1))
    assert changes([a, b]) == f"{b} held 80 tokens and holds 96"


def test_one_changed_token_is_seen_in_a_modest_file_and_not_in_a_huge_one(tmp_path, monkeypatch):
    ids = tokens(400_000)
    before = surveyed([write(tmp_path / "a", ids)])
    ids[50_000] ^= 1
    assert "other content" in differences(before, surveyed([write(tmp_path / "a", ids)]))[0]
    monkeypatch.setattr(identity, "WHOLE_TOTAL_BYTES", 0)
    assert differences(before, large := surveyed([tmp_path / "a"])) == []
    ids[30_000:34_000] ^= 1
    assert differences(large, surveyed([write(tmp_path / "a", ids)]))
    ids[-1] ^= 1
    assert differences(before, surveyed([write(tmp_path / "a", ids)]))
