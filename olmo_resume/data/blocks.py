"""Long lists of integers in a cache, of which any part can be read and checked alone."""

from pathlib import Path

import numpy as np
import xxhash

from olmo_resume.storage.files import replacing

_BLOCK = 512  # Numbers under one checksum.
_BLOCK_BYTES = 8 * _BLOCK + 8


def write_list(path: Path, values: np.ndarray) -> None:
    # What a power cut loses fails its checksum, and is made again.
    with replacing(path, durable=False) as file:
        for number, start in enumerate(range(0, len(values), _BLOCK)):
            block = values[start : start + _BLOCK].astype("<i8", copy=False).tobytes()
            file.write(block + _checksum(block, path, number))


def read_list(path: Path, start: int, stop: int) -> np.ndarray | None:
    """These of the list's values, or None if they are missing or damaged."""
    first, blocks = start // _BLOCK, []
    try:
        with path.open("rb") as file:
            file.seek(first * _BLOCK_BYTES)
            for number in range(first, (stop - 1) // _BLOCK + 1):
                block = file.read(_BLOCK_BYTES)
                if block[-8:] != _checksum(block[:-8], path, number):
                    return None
                blocks.append(block[:-8])
    except OSError:
        return None
    values = np.frombuffer(b"".join(blocks), "<i8")
    return values[start - first * _BLOCK : stop - first * _BLOCK]


def _checksum(block: bytes, path: Path, number: int) -> bytes:
    """With the name and the place in it, no other block can pass for this one."""
    seed = xxhash.xxh3_64_intdigest(f"{path.name} {number}".encode())
    return xxhash.xxh3_64_digest(block, seed=seed)
