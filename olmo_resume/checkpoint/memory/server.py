"""Holds a node's share of the snapshots, and serves it to the job's ranks. Imports no torch.

The memory is in files that have no name, so it goes with the last process that has them open,
however the job ends. The node's own ranks map those files. Other nodes send and read over TCP:
each request is a line of JSON and the bytes that it announces, and so is each answer.
"""

import ctypes
import hmac
import json
import mmap
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from olmo_resume.checkpoint.memory.room import spare_bytes

MAX_LINE_BYTES = 1 << 20
MEMORY_IS_SHORT = "memory is short"
_MFD_CLOEXEC = 1
_SECONDS_TO_SHOW_THE_TOKEN = 600.0  # Or a port scanner's connection would keep a thread for good.


class Refusal(Exception):
    """A request that the server will not meet."""


class Slot(NamedTuple):
    """Each shard has two turns: one holds the snapshot that counts while the other is filled."""

    attempt: int
    shard: int
    turn: int


def _create_memory_file() -> int:
    """From the C library, since conda's builds of Python lack `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"olmo-resume-snapshot", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Buffer:
    def __init__(self, size: int) -> None:
        self.save_id: str | None = None  # Set once it holds a whole shard of that snapshot.
        self._descriptor = _create_memory_file()
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        os.posix_fallocate(self._descriptor, 0, size)  # Now, so that it counts as used.
        self.memory = memoryview(mmap.mmap(self._descriptor, size))

    def __del__(self) -> None:
        with suppress(AttributeError):
            os.close(self._descriptor)


class Holdings:
    """What one node holds. A buffer's memory is freed once no request uses it either."""

    def __init__(self, limit_bytes: float) -> None:
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._buffers: dict[Slot, _Buffer] = {}
        self._attempt = 0
        self.manifest = b""  # Of the snapshot that counts.

    def admit(self, attempt: int) -> None:
        """Shut out the ranks of earlier attempts, which a frozen node may bring back to life."""
        with self._lock:
            self._attempt = max(self._attempt, attempt)
            if attempt < self._attempt:
                raise Refusal("this attempt of the job is over")

    def reserve(self, slot: Slot, size: int) -> _Buffer:
        with self._lock:
            if slot in self._buffers and len(self._buffers[slot].memory) != size:
                del self._buffers[slot]
            if slot not in self._buffers:
                self._check_room(size)
                self._buffers[slot] = _Buffer(size)
            self._buffers[slot].save_id = None
            return self._buffers[slot]

    def _check_room(self, size: int) -> None:
        held = sum(len(buffer.memory) for buffer in self._buffers.values())
        # A save to disk takes a buffer of its own, of up to half of what the snapshots hold.
        room = min(self._limit_bytes, (held + spare_bytes()) / 1.5)
        if held + size > room:
            raise Refusal(
                f"{MEMORY_IS_SHORT}: snapshots need at least {(held + size) / 1e9:.3g} GB, and "
                f"there is room for {max(room, 0) / 1e9:.3g} GB"
            )

    def label(self, slot: Slot, save_id: str) -> None:
        with self._lock:
            self._buffers[slot].save_id = save_id

    def shards(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        with self._lock:
            for slot, buffer in self._buffers.items():
                if buffer.save_id:
                    found.setdefault(buffer.save_id, []).append(slot.shard)
        return found

    def find(self, save_id: str, shard: int) -> _Buffer:
        with self._lock:
            for slot, buffer in self._buffers.items():
                if (buffer.save_id, slot.shard) == (save_id, shard):
                    return buffer
        raise Refusal("that shard is no longer held")

    def commit(self, save_id: str, manifest: bytes) -> None:
        """Make this snapshot the one that counts. Other buffers are reused, or freed."""
        with self._lock:
            self.manifest = manifest
            for slot, buffer in list(self._buffers.items()):
                if buffer.save_id != save_id:
                    buffer.save_id = None
                    if slot.attempt < self._attempt:
                        del self._buffers[slot]

    def clear(self) -> None:
        with self._lock:
            self.manifest = b""
            self._buffers.clear()


class _Session(socketserver.StreamRequestHandler):
    server: "SnapshotServer"
    disable_nagle_algorithm = True
    timeout = _SECONDS_TO_SHOW_THE_TOKEN

    def handle(self) -> None:
        requests: dict[str, Callable[..., None]] = {
            "reserve": self._reserve,
            "label": self._label,
            "put": self._put,
            "commit": self._commit,
            "clear": self._clear,
            "list": self._list,
            "manifest": self._manifest,
            "locate": self._locate,
            "read": self._read,
        }
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # The client has gone, or is none of ours.
        with suppress(OSError, ValueError, LookupError, TypeError):
            while line := self.rfile.readline(MAX_LINE_BYTES):
                request = dict(json.loads(line))
                if not hmac.compare_digest(request.pop("token"), self.server.token):
                    return
                self.connection.settimeout(None)
                try:
                    self._attempt = request.pop("attempt")
                    self.server.holdings.admit(self._attempt)
                    requests[request.pop("request")](**request)
                except (Refusal, OSError) as error:
                    self._answer(error=str(error))
                    return

    def _answer(self, content: bytes | memoryview = b"", **fields: Any) -> None:
        self.wfile.write(json.dumps(fields | {"size": len(content)}).encode() + b"\n")
        if content:
            self.wfile.write(content)

    def _receive(self, into: memoryview) -> None:
        if self.rfile.readinto(into) < len(into):
            raise ConnectionResetError("the sender has gone")

    def _reserve(self, shard: int, turn: int, capacity: int) -> None:
        buffer = self.server.holdings.reserve(Slot(self._attempt, shard, turn), capacity)
        self._answer(path=buffer.path)

    def _label(self, shard: int, turn: int, save_id: str) -> None:
        self.server.holdings.label(Slot(self._attempt, shard, turn), save_id)
        self._answer()

    def _put(self, shard: int, turn: int, capacity: int, save_id: str, size: int) -> None:
        buffer = self.server.holdings.reserve(Slot(self._attempt, shard, turn), capacity)
        self._answer()  # The sender waits for this, so that it hears of a refusal.
        self._receive(buffer.memory[:size])
        buffer.save_id = save_id
        self._answer()

    def _commit(self, save_id: str, size: int) -> None:
        self._answer()
        self._receive(manifest := memoryview(bytearray(size)))
        self.server.holdings.admit(self._attempt)
        self.server.holdings.commit(save_id, bytes(manifest))
        self._answer()

    def _clear(self) -> None:
        self.server.holdings.clear()
        self._answer()

    def _list(self) -> None:
        self._answer(shards=self.server.holdings.shards())

    def _manifest(self) -> None:
        self._answer(self.server.holdings.manifest)

    def _locate(self, save_id: str, shard: int) -> None:
        self._answer(path=self.server.holdings.find(save_id, shard).path)

    def _read(self, save_id: str, shard: int, start: int, length: int) -> None:
        self._answer(self.server.holdings.find(save_id, shard).memory[start : start + length])


class SnapshotServer(socketserver.ThreadingTCPServer):
    """Serves from threads of its own, on a socket that listens, to those who know the token."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, token: str, limit_bytes: float) -> None:
        super().__init__(listener.getsockname(), _Session, bind_and_activate=False)
        self.socket.close()
        self.socket, self.port = listener, listener.getsockname()[1]
        self.token, self.holdings = token, Holdings(limit_bytes)
        threading.Thread(
            target=self.serve_forever, args=[0.1], name="snapshots", daemon=True
        ).start()
