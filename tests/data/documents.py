"""Token files with their documents' ends beside them, as `prepare` and other stacks write them."""

import struct
from pathlib import Path

import msgspec
import numpy as np

from olmo_resume.data import record
from olmo_resume.data.arrays import hash_values


def write_prepared(folder, documents, masks=None, *, dtype="uint16", vocab_size=101, eos_id=99):
    """One part. With `masks`, the documents are chats."""
    hidden = Path(folder, record.FOLDER)
    hidden.mkdir(parents=True, exist_ok=True)
    ids = np.concatenate(documents).astype(dtype)
    ids.tofile(path := hidden.parent / "part-00000.npy")

    def side_file(ending, values):
        values.tofile(hidden / f"part-00000.{ending}")
        return record.SideFile(f"part-00000.{ending}", len(values), hash_values(values))

    content = record.Content(
        hash=hash_values(ids),
        largest_id=int(ids.max()),
        ends=side_file("ends", np.cumsum([len(each) for each in documents], dtype="<i8")),
        mask=masks and side_file("mask", np.concatenate(masks).astype("uint8")),
    )
    made = record.Record(
        job="",
        state="whole",
        tokenizer="a-test-tokenizer",
        fingerprint="0" * 16,
        vocab_size=vocab_size,
        eos_id=eos_id,
        dtype=dtype,
        parts={path.name: len(ids)},
        contents={path.name: content},
        kind="chats" if masks else "text",
    )
    (hidden / record.FILE).write_bytes(msgspec.json.encode(made))
    return str(path)


def random_chats(count, seed=0, longest=14, eos_id=99):
    """Conversations and their masks. The EOS ends each turn, and the answer is the target."""
    generator, chats, masks = np.random.default_rng(seed), [], []
    for length in generator.integers(4, longest + 1, count):
        chat, question = generator.integers(0, eos_id, length), generator.integers(2, length - 1)
        chat[[question - 1, -1]] = eos_id
        chats.append(chat)
        masks.append(np.arange(length) >= question)
    return chats, masks


def write_megatron(prefix, documents, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    lengths = np.array([len(each) for each in sequences], "<i4")
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)])
    code = {"uint16": 8, "int32": 4}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    tables = lengths, offsets.astype("<i8"), firsts.astype("<i8")
    Path(f"{prefix}.idx").write_bytes(head + b"".join(each.tobytes() for each in tables))
    return str(prefix)


def write_datatrove(path, documents, masks=None, dtype="uint16"):
    np.concatenate(documents).astype(dtype).tofile(path)
    np.cumsum([len(each) for each in documents], dtype="<u8").tofile(f"{path}.index")
    if masks:
        np.concatenate(masks).astype(bool).tofile(f"{path}.loss")
    return str(path)


def documents_in(batch):
    """The ids of each document of a batch, and those of them that are predicted."""
    found = []
    for row, lengths in enumerate(batch.doc_lens.tolist()):
        lengths = [length for length in lengths if length]
        pieces = [each[row].split(lengths) for each in (batch.input_ids, batch.labels)]
        pairs = [
            (ids.tolist(), labels[labels >= 0].tolist())
            for ids, labels in zip(*pieces, strict=True)
        ]
        is_padded = batch.unpadded is not None and not batch.unpadded[row].all()
        assert not (is_padded and pairs[-1][1]), "Padding has targets."
        found += pairs[:-1] if is_padded else pairs
    return found
