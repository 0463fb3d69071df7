"""A `data.instance_table` for any token files, with no other trainer."""

import os

import numpy as np

from olmo_resume.data.table import DOCUMENT, Header, Packing, Table


def write_table(path, files, length, instances=70):
    """Each pack has a stretch of each file, and most have padding."""
    generator, tokens = np.random.default_rng(0), [os.path.getsize(file) // 2 for file in files]
    documents = np.empty(instances * len(files), DOCUMENT)
    documents["file"] = np.arange(len(documents)) % len(files)
    documents["length"] = generator.integers(2, length // len(files) + 1, len(documents))
    documents["start"] = generator.integers(0, min(tokens) - length, len(documents))
    header = Header(
        origin="",
        sequence_length=length,
        tokens=tokens,
        instances=[instances] + [0] * (len(files) - 1),
        packing=Packing(bos_id=None, ends_as_listed=[True] * len(files)),
    )
    Table(header, np.full(instances, len(files)), documents).write(path)
