import errno
import hashlib
import json
import multiprocessing
import os
import random
import threading
from collections import defaultdict
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from olmo_resume.data import order as order_module
from olmo_resume.data.loader import Loader
from olmo_resume.data.order import BLOCK, EpochOrder, locate, shuffled
from olmo_resume.distributed.sums.rounds import Assignment
from olmo_resume.errors import DataError
from olmo_resume.progress import Progress
from olmo_resume.storage.files import Lock, locking
from olmo_resume.trainer.data import next_epoch
from tests.data.helpers import damage, dataset, tokens, write


def sha256(indices):
    return hashlib.sha256(np.asarray(indices, "<u4").tobytes()).hexdigest()


def test_order_equals_olmos(golden, tmp_path):
    cases = json.loads((golden / "data_order.json").read_text())["cases"]
    assert len(cases) == 14
    for case in cases:
        count, size, epoch = case["n_instances"], case["global_batch_size"], case["epoch"]
        seed = case["seed"] if case["data_seed"] is None else case["data_seed"]
        order = EpochOrder(tmp_path, count, seed)
        if digest := case.get("global_order_digest"):
            assert sha256(order.batch(epoch, 0, digest["length"])) == digest["sha256"]
            continue
        assert (
            order.batch(epoch, 0, count).tolist()[: len(case["global_order"])]
            == (case["global_order"][:count])
        )
        progress, batches = Progress(epoch=epoch, position=case["start_index"]), []
        while (progress := locate(progress, size, count)).epoch == epoch:
            batches.append(order.batch(epoch, progress.position, size).tolist())
            progress = progress.after_step(size, 1)
        dealt = zip(*case["rank_batches"], strict=True)
        expected = [np.array(by_rank).T.ravel().tolist() for by_rank in dealt]
        assert batches == [batch for batch in expected if len(batch) == size], case["name"]


@pytest.mark.parametrize("seed", range(60))
def test_no_instance_is_repeated_or_lost(tmp_path, seed):
    """Against a model that deals from a plain list, a batch at a time."""
    draw = random.Random(seed)
    count = draw.randint(1, 70)
    data = dataset([write(tmp_path / "a.npy", tokens(2 * count))], length=2)
    skip = [(first, first + draw.randrange(6)) for first in draw.sample(range(1, 60), 3)]
    decks, dealt, seen = [shuffled(count, seed, 0).tolist()], 0, defaultdict(list)

    def deal(size):
        nonlocal dealt
        if len(decks[-1]) < size:
            decks.append(shuffled(count, seed, len(decks)).tolist())
        batch, decks[-1] = decks[-1][:size], decks[-1][size:]
        seen[len(decks) - 1] += batch
        dealt += 1
        return batch

    progress = Progress()
    for _ in range(6):  # Each round is a new job.
        size, ranks = draw.randint(1, min(count, 12)), draw.randint(1, 3)
        forward = draw.choice([0, 0, 1, 3, 25])
        progress = progress.after_skipping(forward, size, count)
        for _ in range(forward):
            deal(size)
        shape = {"batch_size": size, "microbatch_size": draw.randint(1, 4), "sequence_length": 2}
        loaders = [
            Loader(data, EpochOrder(tmp_path, count, seed), **shape, share=share)
            for share in (partial(Assignment(ranks).microbatches, rank=r) for r in range(ranks))
        ]
        for _ in range(draw.randint(0, 7)):
            while any(first <= dealt + 1 <= last for first, last in skip):
                deal(size)
            steps = [loader.load(progress, skip) for loader in loaders]
            pieces = sorted(pair for step in steps for pair in step.microbatches.items())
            trained = [index for _, batch in pieces for index in batch.indices.tolist()]
            assert trained == steps[0].indices.tolist() == deal(size)
            assert (steps[0].start.epoch, steps[0].start.next_batch) == (len(decks) - 1, dealt)
            progress = steps[0].start.after_step(size, 2)
        for loader in loaders:
            loader.close()
    for epoch, indices in seen.items():
        assert sorted(indices + decks[epoch]) == list(range(count))


def test_a_batch_may_span_blocks(tmp_path):
    count = 2 * BLOCK + 5
    stored, in_memory = EpochOrder(tmp_path, count, 3), EpochOrder(None, count, 3)
    for position, size in [(BLOCK - 2, 4), (BLOCK, BLOCK), (count - 7, 7), (0, count)]:
        expected = shuffled(count, 3, 1)[position : position + size].tolist()
        assert stored.batch(1, position, size).tolist() == expected
        assert in_memory.batch(1, position, size).tolist() == expected
    assert stored.checksum(1) == in_memory.checksum(1) != stored.checksum(2)
    (path,) = tmp_path.glob("*epoch1*")
    assert np.array_equal(np.load(path, mmap_mode="r"), shuffled(count, 3, 1))


def test_a_damaged_order_is_never_used(tmp_path):
    expected, checksum = shuffled(90, 1, 0).tolist(), EpochOrder(tmp_path, 90, 1).checksum(0)
    EpochOrder(tmp_path, 90, 1).checksum(1)
    path, other = sorted(tmp_path.glob("*.npy"))
    good, draw = path.read_bytes(), random.Random(0)
    for content in [other.read_bytes(), *(damage(good, draw) for _ in range(200))]:
        path.write_bytes(content)
        order = EpochOrder(tmp_path, 90, 1)
        assert (order.batch(0, 0, 90).tolist(), order.checksum(0)) == (expected, checksum)


def test_every_epoch_and_olmos_file_stay_and_leftovers_go(tmp_path):
    (tmp_path / "global_indices.npy").write_bytes(b"classic")
    (tmp_path / "global_indices-epoch0-seed1-of9.npy.abc123.tmp").touch()
    EpochOrder(tmp_path, 10, 2).checksum(19)
    with closing(EpochOrder(tmp_path, 9, 1)) as order:
        for epoch in range(20):
            order.batch(epoch, 0, 9)
    assert {path.name for path in tmp_path.glob("global*")} == {
        *(f"global_indices-epoch{epoch}-seed1-of9.npy" for epoch in range(20)),
        "global_indices.npy",
    }
    assert (tmp_path / "global_indices.npy").read_bytes() == b"classic"


def _first_batch_and_shuffles(folder):
    calls = []
    order_module.shuffled = lambda *arguments: calls.append(1) or shuffled(*arguments)
    return EpochOrder(folder, 2_000_000, 1).batch(0, 0, 4).tolist(), len(calls)


def test_ranks_that_share_a_folder_shuffle_once(tmp_path):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        batches, shuffles = zip(*pool.map(_first_batch_and_shuffles, [tmp_path] * 3), strict=True)
    assert batches[0] == batches[1] == batches[2] and sum(shuffles) == 1


def test_an_order_that_cannot_be_stored_stays_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    order = EpochOrder(tmp_path / "file/train_data", 10, 6198)
    assert order.batch(0, 0, 10).tolist() == [2, 4, 7, 3, 8, 9, 0, 6, 1, 5]
    assert "stays in memory" in caplog.text


def test_too_little_and_too_much_data():
    with pytest.raises(DataError, match="7 instances, less than one batch of 8"):
        locate(Progress(), 8, 7)
    with pytest.raises(DataError, match="at most 4,294,967,295"):
        EpochOrder(None, 2**32, 0)


def test_an_order_beyond_a_quota_is_shuffled_once_for_a_nodes_ranks(tmp_path, monkeypatch):
    full, spare, locks = tmp_path / "full", tmp_path / "spare", []

    def shuffle(*arguments):
        with locking(full / ".order.lock") as lock:
            locks.append(lock)
        return shuffled(*arguments)

    def allocate(descriptor, *_):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{full}/"):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(order_module, "shuffled", shuffle)
    monkeypatch.setattr(os, "posix_fallocate", allocate)
    for _ in range(3):
        assert EpochOrder(full, 10, 6198, spare=spare).batch(0, 0, 3).tolist() == [2, 4, 7]
    assert locks == [Lock.HELD]  # So it kept no other node waiting.


@pytest.mark.parametrize(
    ("position", "last_step", "prepared"), [(88, 99, False), (92, 25, False), (92, 26, True)]
)
def test_the_next_epoch_is_shuffled_ahead_if_the_run_will_need_it(
    tmp_path, monkeypatch, position, last_step, prepared
):
    monkeypatch.setattr(next_epoch, "SLOW_TO_SHUFFLE", 100)
    timetable = SimpleNamespace(
        config=SimpleNamespace(global_train_batch_size=4),
        state=SimpleNamespace(progress=Progress(position // 4, 0, position)),
        instances=100,
        last_step=last_step,
    )
    data = SimpleNamespace(order=EpochOrder(tmp_path, 100, 1))
    next_epoch.NextEpoch(data, lambda: timetable).after_step(None)
    for thread in threading.enumerate():
        if thread.name == "order":
            thread.join(60)
    assert (tmp_path / "global_indices-epoch1-seed1-of100.npy").exists() == prepared
