"""What a token file's first bytes say: where its ids lie, or that it holds none."""

import io
import math
import re
import struct
import tokenize
from typing import NamedTuple

import numpy as np

from olmo_resume.errors import DataError

HEAD_BYTES = 4096
_NUMPY = (b"\x93NUMPY\x01\x00", b"\x93NUMPY\x02\x00", b"\x93NUMPY\x03\x00")
_LLMC = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}
_DATATROVE = (".ds.index", ".ds.metadata")
_LITGPT = b"LITPKDS"
_LITGPT_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}

_TOKENIZE = "Tokenize its text with `olmo-resume prepare`."
_PREPARE = "`olmo-resume prepare` reads its text, its chats or its token ids."
_CONVERT = "Save its ids as one flat array, with numpy.save."
# A signature short enough to begin a real token file counts only under the format's own name.
_OTHER_FORMATS = (
    (rb"version https://git-lfs", "", "a Git LFS pointer", "Fetch the file with `git lfs pull`."),
    (rb"\x1f\x8b\x08[\0-\x1f]", ".gz", "compressed", f"Unpack it. If it is text: {_TOKENIZE}"),
    (rb"\x1f\x8b\x08[\0\x08].{4}[\0\2\4][\3\xff]", "", "compressed", f"Unpack it. {_TOKENIZE}"),
    (rb"\x28\xb5\x2f\xfd", (".zst", ".zstd"), "compressed", f"Unpack it. {_TOKENIZE}"),
    (rb"", (".mds.br", ".mds.snappy"), "a compressed Mosaic MDS shard", _CONVERT),
    (rb"\x04\x22\x4d\x18", ".lz4", "compressed", f"Unpack it. If it is text: {_TOKENIZE}"),
    (rb"\xfd7zXZ\0|BZh\d1AY&SY", "", "compressed", f"Unpack it. If it is text: {_TOKENIZE}"),
    (rb"PAR1\x15", "", "Parquet", _PREPARE),
    (rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0", "", "Arrow", _PREPARE),
    (rb"PK\x03\x04", (".npz", ".zip", ".pt", ".pth"), "a zip archive", _CONVERT),
    (rb"PK\x03\x04[\0\x0a\x14\x2d]\0[\0\x08][\0\x08][\0\x08]\0", "", "a zip archive", _CONVERT),
    (rb".{257}ustar[\0 ]", "", "a tar archive", "Unpack it."),
    (rb"\x89HDF\r\n\x1a\n", "", "HDF5", _CONVERT),
    (rb'.{3}\0{5}\{"', "", "a safetensors file", _CONVERT),
    (rb"\x80[\2-\5]", (".pkl", ".pickle", ".pt"), "a pickle", _CONVERT),
    (rb"\x80[\4\5]\x95.{3}\0{5}", "", "a pickle", _CONVERT),
    (rb"\x80\x02\x8a\nl\xfc\x9cF", "", "a torch.save file", _CONVERT),
    (rb"", ".mds", "a Mosaic MDS shard", _CONVERT),
    (rb"", (".tfrecord", ".tfrecords"), "a TFRecord file", _CONVERT),
    (rb"\x83\xafp\xd1\r\x88J\?", "", "an ArrayRecord or Riegeli file", _CONVERT),
    (rb"", (".array_record", ".arrayrecord"), "an ArrayRecord file", _CONVERT),
    (rb".{16}\xde\xc0\xef\xbe\x01\0\0\0", "", "an LMDB database", _CONVERT),
    (rb"SQLite format 3\0", "", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\0{7}", "", "a DuckDB database", _CONVERT),
    (rb"Obj\x01.{2,6}avro\.", "", "Avro", _CONVERT),
    (rb"ORC", ".orc", "ORC", _CONVERT),
    (rb"FEA1", ".feather", "Feather", _CONVERT),
    (rb"GGUF[\1-\3]\0\0\0", "", "a GGUF model", "Leave it out."),
    (rb"", ".lance", "a Lance table", _CONVERT),
    (rb"", ".pbin", "a Modalities file, with a header and an index", _CONVERT),
    (rb"", _DATATROVE, "a datatrove side file", "Name only the .ds file beside it."),
    (rb"TNTIDX\0\0", "", "a fairseq or Megatron index", "Name the .bin file beside it."),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "", "an archive", "Unpack it."),
    (rb"\x89PNG\r\n\x1a\n", "", "an image", "Leave it out."),
    (rb"", (".jsonl.br", ".json.br", ".txt.br"), "compressed", _TOKENIZE),
    (rb"\xff\xfe([\t-~]\0){16}|\xfe\xff(\0[\t-~]){16}", "", "text", _TOKENIZE),
    (rb"MMIDIDX\0\0", "", "a Megatron index", "Name it NAME.idx, beside its NAME.bin."),
    (rb"\xff\xfe|\xfe\xff", (".txt", ".jsonl", ".json", ".csv", ".md"), "text", _TOKENIZE),
)
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x1a]")


class Header(NamedTuple):
    format: str
    dtype: str
    count: int  # type: ignore[assignment]
    size_bytes: int


def read_header(name: str, head: bytes, size: int) -> Header | None:
    """The header of a file of `size` bytes that begins with `head`, or None for raw ids."""
    if head.startswith(_NUMPY):
        header = _numpy(name, head)
    elif head[:4] in _LLMC and not any(head[5:8]):
        count = int.from_bytes(head[8:12], "little")
        dtype = _LLMC[head[:4]]
        if size == 1024 + 4 * count:  # Forks keep GPT-2's number for wider ids.
            dtype = "uint32"
        header = Header("llm.c", dtype, count, 1024)
    elif head.startswith(_LITGPT):
        _, code, count = struct.unpack("<QBQ", head[7:24].ljust(17, b"\0"))
        if code not in _LITGPT_DTYPES:
            raise DataError(f"The LitGPT header of {name} names no integer type. Copy it again.")
        header = Header("LitGPT", _LITGPT_DTYPES[code], count, 24)
    else:
        return None
    expected = header.size_bytes + header.count * np.dtype(header.dtype).itemsize
    if size != expected:
        raise DataError(
            f"{name} holds {size:,} bytes, but its {header.format} header promises {expected:,}: "
            f"it is {'truncated' if size < expected else 'damaged'}. Copy the file again."
        )
    return header


def _numpy(name: str, head: bytes) -> Header:
    stream, formats = io.BytesIO(head[len(_NUMPY[0]) :]), np.lib.format
    parse = formats.read_array_header_1_0 if head[6] == 1 else formats.read_array_header_2_0
    try:
        shape, by_columns, dtype = parse(stream)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError):
        raise DataError(f"The NumPy header of {name} is damaged. Copy the file again.") from None
    if dtype.kind not in "uib" or (by_columns and len(shape) > 1):
        raise DataError(
            f"{name} holds {dtype}{' in Fortran order' if by_columns else ''}. "
            "Save it as a flat array of integers."
        )
    return Header("NumPy", str(dtype), math.prod(shape), len(_NUMPY[0]) + stream.tell())


def refuse_other_formats(name: str, head: bytes, size: int, raw_dtype: str) -> None:
    """Refuse a file with no header whose bytes are not ids."""
    for signature, endings, kind, advice in _OTHER_FORMATS:
        if name.lower().endswith(endings) and re.match(signature, head, re.DOTALL):
            raise DataError(f"{name} is {kind}, not an array of token ids. {advice}")
    if name.lower().endswith(".ds.loss") and raw_dtype != "uint8":  # As bytes, it is a mask.
        raise DataError(f"{name} is a datatrove mask. Name only the .ds file beside it.")
    if shard := _indexed_kind(head, size):
        raise DataError(f"{name} is {shard} shard, which begins with an index. {_CONVERT}")
    if _is_tfrecord(head):
        raise DataError(f"{name} is a TFRecord file, not an array of token ids. {_CONVERT}")
    # Text is its own bytes' ids, so as uint8 it is a token file.
    if np.dtype(raw_dtype).itemsize > 1 and _is_text(name, head):
        raise DataError(f"{name} is text, not an array of token ids. {_TOKENIZE}")


def _indexed_kind(head: bytes, size: int) -> str | None:
    """A count of items, and then where each begins and where the last ends.

    LitData's items follow at once, and those of MDS after a description in JSON.
    """
    words = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    if len(words) < 3 or not words[0] or words[1] < (index_bytes := 4 * (words[0] + 2)):
        return None
    offsets = words[1 : words[0] + 2]
    ends_right = offsets[-1] == size if len(offsets) > words[0] else offsets[-1] < size
    if not ends_right or (np.diff(offsets) < 0).any():
        return None
    if words[1] == index_bytes:
        return "a LitData"
    if index_bytes + 2 <= len(head):
        return "a Mosaic MDS" if head.startswith(b'{"', index_bytes) else None
    return "a Mosaic MDS" if len(head) == HEAD_BYTES and np.diff(offsets).all() else None


def _is_tfrecord(head: bytes) -> bool:
    """A record's length in eight bytes, and then their CRC-32C, rotated and shifted."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    return head[8:12] == masked.to_bytes(4, "little")


def _is_text(name: str, head: bytes) -> bool:
    """Ids below 2,304, the commonest in any vocabulary, have a byte that text lacks."""
    if not head or _CONTROLS.search(head):
        return False
    if name.lower().endswith((".txt", ".jsonl", ".json", ".csv", ".tsv", ".md")):
        return True
    # A short file may hold a few ids that spell text by chance.
    return len(set(head)) > 8 and (len(head) >= 512 or head.isascii())
