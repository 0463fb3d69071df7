"""Every foreign format is read as tensors made of pieces, each a range of some file."""

import bisect
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.compat.stored import Span, Stored, damaged
from olmo_resume.distributed.shards import Shard
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

NO_CHECKSUMS = "Its tensors have no checksums, so damaged bytes cannot be detected."


@dataclass(frozen=True)
class TensorPiece:
    """Elements `start` to `stop` of a flattened tensor, found in `data` from `offset` on."""

    start: int
    stop: int
    file: str
    data: Stored | Callable[[], Stored]  # A function, where opening the file can wait.
    offset: int = 0

    def stored(self) -> Stored:
        return self.data if isinstance(self.data, Stored) else self.data()


def box_pieces(
    shape: Sequence[int],
    corner: Sequence[int],
    sizes: Sequence[int],
    file: str,
    data: Callable[[], Stored],
) -> Iterator[TensorPiece]:
    """The pieces of a shard that is a box within its tensor: just one, if it has whole rows."""
    if not math.prod(sizes):
        return
    axes = list(zip(corner, sizes, shape, strict=True))
    if not all(0 <= first < first + size <= whole for first, size, whole in axes):
        raise damaged(file, f"a shard of size {sizes} at {corner} lies outside {shape}")
    split = max((axis for axis in range(len(shape)) if sizes[axis] != shape[axis]), default=0)
    length = math.prod(sizes[split:])
    outer = itertools.product(*(range(first, first + size) for first, size, _ in axes[:split]))
    for count, index in enumerate(outer):
        place = (*index, *corner[split:])
        start = sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(place))
        yield TensorPiece(start, start + length, file, data, count * length)


@dataclass
class PiecedTensor:
    """A whole tensor. With `pieces` None it is all zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[TensorPiece] | None = field(default_factory=list)

    @classmethod
    def whole(cls, *parts: Stored) -> "PiecedTensor":
        """The tensor that has the rows of these, in order."""
        first = parts[0]
        shape = (sum(part.shape[0] for part in parts), *first.shape[1:]) if first.shape else ()
        pieces, end = [], 0
        for part in parts:
            if part.shape[1:] != first.shape[1:]:
                raise damaged(part.span.location, f"{part.shape} does not fit {first.shape}")
            pieces.append(TensorPiece(end, end := end + part.numel, part.span.location, part))
        return cls(shape, first.dtype, pieces)

    def check_pieces(self, name: str, location: str, *, replicated: bool = False) -> None:
        """Put the pieces in order, and see that they hold each element exactly once."""
        if not all(type(size) is int and size >= 0 for size in self.shape):
            raise damaged(location, f"{name} has the shape {self.shape}")
        if self.pieces is None:
            return
        kept: list[TensorPiece] = []
        end, numel = 0, math.prod(self.shape)
        for piece in sorted(self.pieces, key=lambda piece: (piece.start, piece.stop)):
            if piece.start == piece.stop:
                continue
            if not (type(piece.start) is type(piece.stop) is int and 0 <= piece.start < piece.stop):
                raise damaged(piece.file, f"it has elements {piece.start}:{piece.stop} of {name}")
            if replicated and kept and (piece.start, piece.stop) == (kept[-1].start, end):
                continue
            if piece.start < end:
                raise damaged(piece.file, f"its shard of {name} overlaps that in {kept[-1].file}")
            if piece.start > end:
                numel = piece.start
                break
            kept.append(piece)
            end = piece.stop
        if end < numel:
            raise damaged(location, f"elements {end:,} to {numel:,} of {name} are missing")
        if end > numel:
            raise damaged(kept[-1].file, f"its shard of {name} runs past the shape {self.shape}")
        self.pieces = kept

    def overlapping(self, start: int, stop: int) -> list[TensorPiece]:
        pieces = self.pieces or []
        first = bisect.bisect_right(pieces, start, key=lambda piece: piece.stop)
        return pieces[first : bisect.bisect_left(pieces, stop, key=lambda piece: piece.start)]

    def elements(self, start: int, stop: int) -> Tensor:
        """Read part of the flattened tensor, touching no other bytes."""
        found = [(piece, piece.stored()) for piece in self.overlapping(start, stop)]
        for piece, stored in found:
            if stored.dtype != self.dtype or piece.offset + piece.stop - piece.start > stored.numel:
                fault = f"a shard of {stored.dtype} {stored.shape} does not belong to a tensor of"
                raise damaged(piece.file, f"{fault} {self.dtype} {self.shape}")
        make = torch.zeros if self.pieces is None else torch.empty
        out = make(stop - start, dtype=self.dtype, device="cpu")
        for piece, stored in found:
            low = max(start, piece.start)
            high = min(stop, piece.stop)
            if low < high:
                stored.read_into(out[low - start : high - start], piece.offset + low - piece.start)
        return out


class ForeignSource(Source):
    """A checkpoint in another trainer's format. Its tensors' pieces have been checked."""

    def __init__(
        self,
        location: str,
        format: str,
        description: Description,
        tensors: Mapping[str, PiecedTensor],
        notes: Sequence[str],
    ) -> None:
        self.location = redact(location)
        self.format = format
        self.description = description
        self.tensors, self.notes = tensors, tuple(notes)
        self.rank_states: Sequence[bytes] = ()
        self.specs = {
            name: TensorSpec(tensor.shape, str(tensor.dtype).removeprefix("torch."))
            for name, tensor in tensors.items()
        }

    def rank_state(self, rank: int) -> bytes | None:
        return self.rank_states[rank] if rank < len(self.rank_states) else None

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        tensor = self.tensors[name]
        if not 0 <= start <= stop <= (tensor.shape[0] if tensor.shape else 1):
            raise IndexError(f"{name} has the shape {tensor.shape}, and no rows {start}:{stop}")
        width = math.prod(tensor.shape[1:])
        found = tensor.elements(start * width, stop * width)
        for piece in tensor.overlapping(start * width, stop * width):
            piece.stored().span.verify()
        return found.reshape(stop - start, *tensor.shape[1:])

    def load(self, targets: Mapping[str, Shard]) -> None:
        """Read this rank's rows, and verify its share of the checksums.

        A checksum covers more than one rank's rows. So that every rank need not read it all,
        it falls to the rank that holds one element, picked evenly by the tensor's name.
        """
        checker: dict[Span, str] = {}  # Tensors that are views of one buffer share its checksum.
        for name in sorted(targets):
            for piece in self.tensors[name].pieces or ():
                if isinstance(piece.data, Stored):
                    checker.setdefault(piece.data.span, name)

        def fill(name: str) -> None:
            tensor, shard = self.tensors[name], targets[name]
            start = shard.first_row * math.prod(tensor.shape[1:])
            stop = start + shard.local.numel()
            if start == stop:
                return
            shard.local.copy_(tensor.elements(start, stop).reshape(shard.local.shape))
            for piece in tensor.overlapping(start, stop):
                span = piece.stored().span
                picked = piece.start + zlib.crc32(name.encode()) % (piece.stop - piece.start)
                if shard.primary and start <= picked < stop and checker.get(span, name) == name:
                    span.verify()

        in_threads(fill, targets, 16 if is_url(self.location) else 1)
