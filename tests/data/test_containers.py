"""Other trainers' containers, whose bytes would all pass for the ids of a large vocabulary."""

import io
import json
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
import torch

from olmo_resume.data.arrays import open_array
from olmo_resume.errors import DataError
from tests.data.helpers import tokens, write


def mds(samples):
    description = json.dumps({"column_names": ["tokens"], "format": "mds"}).encode()
    offsets = 4 * (samples + 2) + len(description) + 32 * np.arange(samples + 1)
    index = np.array([samples, *offsets], "<u4").tobytes()
    return index + description + tokens(16 * samples).tobytes()


def tfrecord():
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(sink := io.BytesIO()).write(tokens(80).tobytes())
    return sink.getvalue()


def old_torch_save():
    torch.save(torch.arange(80), sink := io.BytesIO(), _use_new_zipfile_serialization=False)
    return sink.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table documents (ids blob)")
        return connection.serialize()


CONTAINERS = {
    "shard.00000.mds": (lambda: mds(3)[:-2], "Mosaic MDS"),
    "few.npy": (lambda: mds(3), "Mosaic MDS"),
    "many.npy": (lambda: mds(2000), "Mosaic MDS"),
    "train-00000-of-00008": (tfrecord, "TFRecord"),
    "ids.bin": (old_torch_save, "torch.save"),
    "ids.db": (database, "SQLite"),
    "a.ds.index": (lambda: struct.pack("<2Q", 5, 9), "datatrove"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_refused_by_its_name(tmp_path, name):
    make, kind = CONTAINERS[name]
    (tmp_path / name).write_bytes(make())
    with pytest.raises(DataError, match=f"{name} is an? {kind}"):
        open_array(str(tmp_path / name), "uint16", "memmap_dtype")


def test_ids_that_begin_like_an_index_are_read(tmp_path):
    ids = [1, 12, 16, *tokens(2000)]
    assert open_array(write(tmp_path / "a", ids, "uint32"), "uint32", "").count == len(ids)
