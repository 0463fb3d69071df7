"""The image of this rank's file in host memory: filled by one copy, then written as it lies."""

import errno
import fcntl
import json
import logging
import mmap
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from olmo_resume.checkpoint.manifest import DTYPES, FileEntry, Head, checksum
from olmo_resume.checkpoint.reader import dtype_name
from olmo_resume.checkpoint.shardfile import BLOCK_BYTES, CHECKSUMS, RANK_STATE, block_checksums
from olmo_resume.checkpoint.source import TensorSpec
from olmo_resume.distributed.shards import Shard
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

_WRITE_BYTES = 32 << 20
_HEADER_SLACK_BYTES = 640  # For the metadata and the last two entries, which vary in length.
_RANK_STATE_SLACK_BYTES = 64 << 10


def _signature(tensors: Mapping[str, Shard]) -> list[tuple[Any, ...]]:
    return [
        (name, s.shape, s.first_row, s.primary, s.local.shape, s.local.dtype, s.local.device)
        for name, s in tensors.items()
    ]


def _saved_rows(shard: Shard) -> int:
    return (len(shard.local) if shard.shape else 1) if shard.primary else 0


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def metadata_of(head: Head) -> dict[str, str]:
    """What a shard's header says of its save."""
    return {"save_id": head.save_id, "run_id": head.run_id or "", "step": str(head.step)}


def _private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class Snapshot:
    """Laid out once for a set of tensors, and reused by every save of them."""

    def __init__(
        self,
        tensors: Mapping[str, Shard],
        rank_state_bytes: int,
        get_memory: Callable[[int], mmap.mmap] = _private_memory,
    ) -> None:
        self._get_memory = get_memory
        self._signature = _signature(tensors)
        self.specs = {
            name: TensorSpec(tuple(shard.shape), dtype_name(shard.local))
            for name, shard in tensors.items()
        }
        self.spans = {name: (s.first_row, _saved_rows(s)) for name, s in tensors.items()}
        saved = {name: shard.local for name, shard in tensors.items() if _saved_rows(shard)}
        self._entries: dict[str, Any] = {}
        self._data_bytes = 0
        # Widest first: safetensors allows no gaps, and each tensor must be aligned.
        for name in sorted(saved, key=lambda name: -saved[name].element_size()):
            start, self._data_bytes = self._data_bytes, self._data_bytes + saved[name].nbytes
            self._entries[name] = {
                "dtype": DTYPES[self.specs[name].dtype][0],
                "shape": list(saved[name].shape) if self.specs[name].shape else [],
                "data_offsets": [start, self._data_bytes],
            }
        self._data_start = -(-(len(_compact(self._entries)) + _HEADER_SLACK_BYTES) // 64) * 64
        self._rank_state_room = rank_state_bytes + _RANK_STATE_SLACK_BYTES
        body = self._data_start + self._data_bytes + self._rank_state_room
        self._devices = {tensor.device for tensor in saved.values() if tensor.is_cuda}
        self.capacity = body + 8 * -(-body // BLOCK_BYTES)
        self._memory = self._allocate(self.capacity)
        data = torch.frombuffer(self._memory, dtype=torch.uint8)[self._data_start :]
        self._views = {
            name: data[slice(*entry["data_offsets"])]
            .view(saved[name].dtype)
            .view(saved[name].shape)
            for name, entry in self._entries.items()
        }
        self._rank_state = b""
        self.image = self._memory[:0]  # The whole file, once it is written.

    def _allocate(self, size: int) -> memoryview:
        memory = self._get_memory(size)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        if self._devices:
            self._pin(memory)
        return memoryview(memory)

    def _pin(self, memory: mmap.mmap) -> None:
        """By hand, since torch's pinned allocator rounds up to a power of two."""
        runtime = torch.cuda.cudart()
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        if int(code := runtime.cudaHostRegister(address, len(memory), 1)) == 0:
            release = weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), memory)
            release.atexit = False
            return
        with suppress(RuntimeError):  # The runtime keeps the error for the next launch to report.
            torch.ones(1, device=next(iter(self._devices)))
        log.warning(
            "Cannot pin %.1f GB of host memory (%s), so each save holds training up for longer. "
            "Raise the limit on locked memory, as with `ulimit -l unlimited`.",
            len(memory) / 1e9,
            runtime.cudaGetErrorString(code),
        )

    def fits(self, tensors: Mapping[str, Shard], rank_state_bytes: int) -> bool:
        return rank_state_bytes <= self._rank_state_room and _signature(tensors) == self._signature

    def capture(self, tensors: Mapping[str, Shard], rank_state: bytes) -> None:
        """Copy the state. This is all that training waits for."""
        with torch.no_grad():
            for name, view in self._views.items():
                view.copy_(tensors[name].local, non_blocking=True)
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()
        self._rank_state = bytes(rank_state)

    def _complete_body(self, metadata: dict[str, str]) -> int:
        """Put the header before the tensors and the rank's state after; return the length."""
        state_end = self._data_bytes + len(self._rank_state)
        body = self._data_start + state_end
        blocks = -(-body // BLOCK_BYTES)
        header = {
            "__metadata__": metadata,
            **self._entries,
            RANK_STATE: {
                "dtype": "U8",
                "shape": [len(self._rank_state)],
                "data_offsets": [self._data_bytes, state_end],
            },
            CHECKSUMS: {
                "dtype": "U8",
                "shape": [blocks, 8],
                "data_offsets": [state_end, state_end + 8 * blocks],
            },
        }
        length = self._data_start - 8
        self._memory[:8] = length.to_bytes(8, "little")
        self._memory[8 : self._data_start] = _compact(header).ljust(length)
        self._memory[body - len(self._rank_state) : body] = self._rank_state
        return body

    def _seal(self, body: int) -> FileEntry:
        """Finish the image with the checksums of its body."""
        table = block_checksums(self._memory[:body], BLOCK_BYTES)
        self._memory[body : body + len(table)] = table
        self.image = self._memory[: body + len(table)]
        return FileEntry(len(self.image), checksum(table))

    def seal(self, metadata: dict[str, str]) -> FileEntry:
        """Finish the image where it lies."""
        return self._seal(self._complete_body(metadata))

    def write(self, path: Path, metadata: dict[str, str]) -> FileEntry:
        """Write the image durably, and past the page cache where the file system allows it.

        That saves a second copy, and the cache is better spent on token files.
        """
        body = self._complete_body(metadata)
        aligned = body // mmap.PAGESIZE * mmap.PAGESIZE
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            # The checksums come last in the file, so they are worked out while the disk is busy.
            stages: list[Callable[[], Any]] = [
                partial(self._write_direct, descriptor, aligned),
                partial(self._seal, body),
            ]
            done, entry = in_threads(lambda stage: stage(), stages, len(stages))
            while done < len(self.image):
                done += os.write(descriptor, self.image[done : done + _WRITE_BYTES])
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return entry

    def _write_direct(self, descriptor: int, length: int) -> int:
        """Return how much of it the file system would take that way."""
        flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
            while done < length:
                done += os.write(descriptor, self._memory[done : min(done + _WRITE_BYTES, length)])
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
                raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return done
