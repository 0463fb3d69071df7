import threading
from contextlib import closing

import numpy as np
import pytest

from olmo_resume.data import order as order_module
from olmo_resume.data.loader import Loader
from olmo_resume.data.order import EpochOrder, shuffled
from olmo_resume.errors import DataError, StorageError
from olmo_resume.progress import Progress
from olmo_resume.storage import remote
from tests.data.helpers import dataset, tokens, write


def loader(data, folder=None, **settings):
    shape = {"batch_size": 4, "microbatch_size": 2, "sequence_length": 8}
    return closing(Loader(data, EpochOrder(folder, len(data), 1), **shape | settings))


def test_a_late_start_reads_nothing_that_was_consumed(tmp_path, monkeypatch):
    path = tmp_path / "a.npy"
    with path.open("wb") as file:
        file.truncate(16_000_000)
    data, order = dataset([path]), shuffled(1_000_000, 1, 0)
    EpochOrder(tmp_path, 1_000_000, 1).checksum(0)
    read, real = [], remote.read_range
    monkeypatch.setattr(remote, "read_range", lambda *a: read.append(a[1] // 16) or real(*a))
    monkeypatch.setattr(order_module, "shuffled", lambda *a: pytest.fail("shuffled again"))
    with loader(data, tmp_path, prefetch=2) as late:
        step = late.load(Progress(step=249_990, position=999_960))
    assert step.indices.tolist() == read[:4] == order[999_960:999_964].tolist()
    assert set(read) <= set(order[999_960:999_972].tolist())


def test_the_next_steps_are_read_ahead_and_only_once(tmp_path):
    data, reads = dataset([write(tmp_path / "a.npy", tokens(800))]), []
    real, ahead = data.read, threading.Event()

    def read(indices, pin):
        reads.extend(indices.tolist())
        if len(reads) == 12:
            ahead.set()
        return real(indices)

    data.read = read
    with loader(data, prefetch=2) as steps:
        progress = steps.load(Progress()).start
        assert ahead.wait(30)
        for _ in range(10):
            progress = steps.load(progress.after_step(4, 8)).start
    assert len(reads) == len(set(reads)) >= 44


def test_load_may_jump_back_and_ahead(tmp_path):
    data = dataset([write(tmp_path / "a.npy", tokens(800))])
    with loader(data, threads=3) as steps:
        for epoch, position in [(0, 0), (0, 4), (0, 0), (5, 50), (0, 4), (0, 4)]:
            step = steps.load(Progress(epoch=epoch, position=position))
            expected = shuffled(100, 1, epoch)[position + 2 : position + 4]
            assert step.microbatches[1].digest == data.read(expected).digest


def test_an_error_waits_for_the_step_that_needs_the_batch(tmp_path, monkeypatch):
    ids = tokens(800)
    ids[8 * shuffled(100, 1, 0)[4]] = 5000
    with monkeypatch.context() as patch:  # As in a large file, of which a start reads little.
        patch.setattr("olmo_resume.data.identity.check_ids", lambda *_: None)
        data = dataset([write(tmp_path / "a.npy", ids)])
    with loader(data) as steps:
        assert len(steps.load(Progress()).microbatches) == 2
        with pytest.raises(DataError, match=r"a\.npy holds the token id 5000"):
            steps.load(Progress(position=4))


def test_a_read_that_hangs_times_out(tmp_path):
    data, release = dataset([write(tmp_path / "a.npy", tokens(800))]), threading.Event()
    data.read = lambda *arguments, **_: release.wait(60)
    with loader(data, timeout=0.05) as steps:
        with pytest.raises(StorageError, match=r"step 1 did not arrive.*data\.timeout"):
            steps.load(Progress())
        release.set()


def test_a_rank_beyond_the_microbatches_gets_none(tmp_path):
    data = dataset([write(tmp_path / "a.npy", tokens(800))])
    with loader(data, share=lambda count: range(2, count, 3)) as steps:
        step = steps.load(Progress())
    assert step.microbatches == {} and np.array_equal(step.indices, shuffled(100, 1, 0)[:4])


@pytest.mark.gpu
def test_pinned_batches_reach_the_device(tmp_path):
    data = dataset([write(tmp_path / "a.npy", tokens(800))], generate_doc_lengths=True)
    with loader(data, pin=True) as steps:
        batch = steps.load(Progress()).microbatches[0]
    moved = batch.to("cuda")
    assert batch.input_ids.is_pinned() and moved.labels.is_cuda and not moved.doc_lens.is_cuda
    assert moved.input_ids.cpu().equal(batch.input_ids)
