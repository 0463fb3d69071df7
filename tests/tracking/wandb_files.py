"""Read back what the real W&B client wrote: protobufs in a LevelDB-style log."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def records(path):
    content, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4) and at <= len(content):  # A whole record, or its last piece.
            yield Record.FromString(pending)
            pending = b""


def read(folder, kind):
    """The records of one kind, from every start of the run in turn."""
    paths = sorted(folder.glob("wandb/*run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    found = (
        record for path in paths if "latest" not in path.parent.name for record in records(path)
    )
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def rows(folder):
    return [values(history.item) for history in read(folder, "history")]
