"""Which instances each batch holds: OLMo's shuffle, and where a run stands in it."""

import errno
import io
import logging
import math
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from olmo_resume.errors import DataError
from olmo_resume.progress import Progress
from olmo_resume.storage.files import locking, replacing

log = logging.getLogger(__name__)

BLOCK = 1 << 16  # Indices under one checksum.
# Classic OLMo's file in the same folder is `global_indices.npy`.
_NAME = re.compile(r"\.?global_indices-epoch(\d+)-(seed\d+-of\d+(?:-by\d+)?)\.npy(\.\w+\.tmp)?")


class BatchSource(Protocol):
    """Any batch as a function of saved state. Any thread may ask, for any batch, in any order."""

    def batch_at(self, start: Progress, size: int) -> np.ndarray:
        """The instance numbers of the batch that begins here."""


def locate(
    progress: Progress, batch_size: int, instances: int, skip: Sequence[tuple[int, int]] = ()
) -> Progress:
    """Move past skipped batches, and past the end of an epoch, to the next batch to train on."""
    if instances < batch_size:
        raise DataError(
            f"The data holds {instances:,} instances, less than one batch of {batch_size:,}. "
            "Add data, or lower global_train_batch_size or model.max_sequence_length."
        )
    for first, last in sorted(skip):
        if first <= progress.next_batch <= last:
            batches = last - progress.next_batch + 1
            progress = progress.after_skipping(batches, batch_size, instances)
    return progress.aligned(batch_size, instances)


def shuffled(instances: int, seed: int, epoch: int, chunk_size: int = 1) -> np.ndarray:
    """One epoch's order, as classic OLMo makes it. A chunk stays together, as in OLMo-core."""
    order = np.arange(0, instances, chunk_size, dtype="<u4")
    np.random.Generator(np.random.PCG64(seed + epoch)).shuffle(order)
    if chunk_size == 1:
        return order
    return np.add.outer(order, np.arange(chunk_size, dtype="<u4")).reshape(-1)


class EpochOrder:
    """Each epoch's order, shuffled once and kept in `folder`. Needs no collective.

    A file is a NumPy array followed by a checksum for each block and one over those. A batch
    reads and checks only its own block, so a resume costs the same at any size and position.
    What `folder` cannot take goes to `spare`, which a node's ranks share, or else stays in memory.
    """

    def __init__(
        self,
        folder: Path | None,
        instances: int,
        seed: int,
        chunk_size: int = 1,
        spare: Path | None = None,
    ) -> None:
        if instances >= 2**32:
            raise DataError(
                f"The data holds {instances:,} instances, and OLMo's order numbers at most "
                f"{2**32 - 1:,}. Use longer sequences or fewer files."
            )
        self.instances = instances
        self.seed = seed
        self._folder = folder
        self.chunk_size, self._spare = chunk_size, spare
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<u4", "fortran_order": False, "shape": (instances,)}
        )
        self._header, self._blocks = header.getvalue(), -(-instances // BLOCK)
        self._lock = threading.Lock()
        self._prepared = set[int]()
        self._shuffled = lru_cache(2)(lambda epoch: shuffled(instances, seed, epoch, chunk_size))
        self._block = lru_cache(8)(self._load_block)

    def batch(self, epoch: int, position: int, size: int) -> np.ndarray:
        if not 0 <= position < position + size <= self.instances:
            raise ValueError(f"No batch of {size} at {position} among {self.instances} instances")
        numbers = range(position // BLOCK, (position + size - 1) // BLOCK + 1)
        pieces = [
            self._block(epoch, n)[0][max(position - n * BLOCK, 0) : position + size - n * BLOCK]
            for n in numbers
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def batch_at(self, start: Progress, size: int) -> np.ndarray:
        return self.batch(start.epoch, start.position, size)

    def checksum(self, epoch: int) -> str:
        """The identity of the epoch's whole order."""
        return self._block(epoch, 0)[1]

    def prepare(self, epoch: int) -> None:
        """Begin to store an epoch's order in the background, so that no step waits for it."""
        if self._folder is not None and epoch not in self._prepared:
            self._prepared.add(epoch)
            threading.Thread(target=self.checksum, args=[epoch], name="order", daemon=True).start()

    def close(self) -> None:
        self._block.cache_clear()
        self._shuffled.cache_clear()

    def _load_block(self, epoch: int, number: int) -> tuple[np.ndarray, str]:
        if found := self._read(epoch, number):
            return found
        with self._lock:
            while self._folder is not None:
                try:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    # Where the file system has no locks, ranks only repeat each other's work.
                    with locking(self._folder / ".order.lock", wait_seconds=math.inf):
                        # Another rank may have built it while this one waited.
                        if not (found := self._read(epoch, number)):
                            self._write(self._folder, epoch)
                        if found := found or self._read(epoch, number):
                            return found
                    break
                except OSError as error:
                    self._folder, self._spare = self._spare, None
                    place = f"goes to {self._folder}" if self._folder else "stays in memory"
                    log.warning(f"The data order {place}, as it cannot be stored: {error}")
            order = self._shuffled(epoch)
        block = order[number * BLOCK : (number + 1) * BLOCK].copy()
        return block, xxhash.xxh3_64_hexdigest(_block_sums(order))

    def _name(self, epoch: int) -> str:
        chunks = f"-by{self.chunk_size}" if self.chunk_size > 1 else ""
        return f"global_indices-epoch{epoch}-seed{self.seed}-of{self.instances}{chunks}.npy"

    def _last_checksum(self, epoch: int, sums: bytes) -> bytes:
        # With the name in it, another epoch's file cannot pass for this one.
        return xxhash.xxh3_64_digest(self._name(epoch).encode() + sums)

    def _read(self, epoch: int, number: int) -> tuple[np.ndarray, str] | None:
        """The block and the epoch's checksum, or None if they are missing or damaged."""
        if (folder := self._folder) is None:
            return None
        try:
            # Not mapped: on NFS, a mapped file that another node prunes is a SIGBUS.
            with (folder / self._name(epoch)).open("rb") as file:
                file.seek(len(self._header) + 4 * BLOCK * number)
                block = file.read(4 * min(BLOCK, self.instances - BLOCK * number))
                file.seek(len(self._header) + 4 * self.instances)
                sums = file.read(8 * self._blocks)
                last = file.read(8)
        except OSError:
            return None
        expected = sums[8 * number : 8 * number + 8]
        if last != self._last_checksum(epoch, sums) or xxhash.xxh3_64_digest(block) != expected:
            return None
        return np.frombuffer(block, "<u4"), xxhash.xxh3_64_hexdigest(sums)

    def _write(self, folder: Path, epoch: int) -> None:
        path = folder / self._name(epoch)
        if path.exists():
            log.warning(f"{path} is damaged, and is being built again.")
        for name in os.listdir(folder):
            if (match := _NAME.fullmatch(name)) and name != self._name(int(match[1])):
                (folder / name).unlink(missing_ok=True)  # A killed draft, or of other data.
        _check_room(folder, 4 * self.instances)  # Or ranks would shuffle in turn to find out.
        order = self._shuffled(epoch)  # Kept, in case it cannot be written after all.
        sums = _block_sums(order)
        # What a power cut loses fails its checksum and is built again.
        with replacing(path, durable=False) as file:
            file.writelines([self._header, order.data, sums, self._last_checksum(epoch, sums)])
        self._shuffled.cache_clear()


def _check_room(folder: Path, size_bytes: int) -> None:
    """Only asking for the room shows a quota."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(error.errno, error.strerror, str(folder)) from None


def _block_sums(order: np.ndarray) -> bytes:
    starts = range(0, len(order), BLOCK)
    return b"".join(xxhash.xxh3_64_digest(order[start : start + BLOCK].data) for start in starts)
