"""How a rank reaches the snapshots that the job's nodes hold."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, NamedTuple

from olmo_resume.checkpoint.memory.server import MAX_LINE_BYTES
from olmo_resume.errors import StorageError
from olmo_resume.storage.threads import in_threads

_SECONDS_FOR_A_SPARE = 5.0  # Nothing ends an attempt in which a spare has frozen.


class Holder(NamedTuple):
    """A node's snapshot server."""

    name: str
    address: str
    port: int


class Connection:
    def __init__(self, peer: socket.socket, answers: BufferedReader, **credentials: object) -> None:
        self._peer = peer
        self._answers = answers
        self._credentials = credentials

    def ask(self, request: str, **fields: object) -> dict[str, Any]:
        message = {"request": request, **self._credentials, **fields}
        self._peer.sendall(json.dumps(message).encode() + b"\n")
        return self._answer()

    def send(self, request: str, content: bytes | memoryview, **fields: object) -> None:
        self.ask(request, size=len(content), **fields)
        self._peer.sendall(content)
        self._answer()

    def manifest(self) -> bytes:
        """That of the snapshot which counts on this node. It is empty if there is none."""
        content = bytearray(self.ask("manifest")["size"])
        self._receive(memoryview(content))
        return bytes(content)

    def read_into(self, save_id: str, shard: int, start: int, buffer: memoryview) -> None:
        answer = self.ask("read", save_id=save_id, shard=shard, start=start, length=len(buffer))
        if answer["size"] != len(buffer):
            raise OSError("the shard is too short")
        self._receive(buffer)

    def _receive(self, buffer: memoryview) -> None:
        if self._answers.readinto(buffer) < len(buffer):
            raise OSError("it closed the connection")

    def _answer(self) -> dict[str, Any]:
        if not (line := self._answers.readline(MAX_LINE_BYTES)).endswith(b"\n"):
            raise OSError("it closed the connection")
        if "error" in (answer := json.loads(line)):
            raise OSError(answer["error"])
        return answer


@dataclass(frozen=True)
class Holders:
    """The servers of one attempt of a job."""

    active: tuple[Holder, ...]  # In the order of `World.nodes`.
    idle: tuple[Holder, ...]  # Nodes with no ranks, which may hold pieces from earlier attempts.
    token: str
    attempt: int

    @property
    def all(self) -> tuple[Holder, ...]:
        return self.active + self.idle

    @contextmanager
    def connect(self, holder: Holder) -> Iterator[Connection]:
        """Any failure inside becomes a `StorageError` that names the node."""
        timeout = _SECONDS_FOR_A_SPARE if holder in self.idle else None
        try:
            with (
                socket.create_connection((holder.address, holder.port), timeout) as peer,
                peer.makefile("rb") as answers,
            ):
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield Connection(peer, answers, token=self.token, attempt=self.attempt)
        except OSError as error:
            raise StorageError(f"on {holder.name}, {error.strerror or error}") from None

    def commit(self, save_id: str, manifest: bytes, holders: tuple[Holder, ...]) -> None:
        def tell(holder: Holder) -> None:
            with self.connect(holder) as connection:
                connection.send("commit", manifest, save_id=save_id)

        in_threads(tell, holders)

    def clear(self, holders: tuple[Holder, ...]) -> None:
        def tell(holder: Holder) -> None:
            with suppress(StorageError), self.connect(holder) as connection:
                connection.ask("clear")

        in_threads(tell, holders)
