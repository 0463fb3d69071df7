"""manifest.json, version 1, as docs/checkpoint-format.md lays it out. Imports no torch."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import xxhash

from olmo_resume.checkpoint import blobs
from olmo_resume.checkpoint.source import Description, TensorSpec
from olmo_resume.errors import CheckpointError, DamagedCheckpointError
from olmo_resume.progress import Progress
from olmo_resume.storage.files import redact, spell_out_floats
from olmo_resume.storage.safetensors import DTYPES

FORMAT, VERSION = "olmo-resume", 1
MANIFEST = "manifest.json"
SHARD_NAME = re.compile(r"shard-\d{5,9}\.safetensors")
MAX_BYTES, MAX_HEAD_BYTES, MAX_DEPTH = 64 << 20, 1024, 32

# Fixed by the format, whatever fields Progress may gain.
_PROGRESS = ("step", "epoch", "position", "tokens", "fast_forwarded")
_FLOAT = "$float"  # JSON has no NaN or infinity, so they are written as {"$float": "nan"}.
_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{16})", "head_checksum": "([0-9a-f]{16})",')
_VERSION = re.compile(rb'"format_version":\s*(\d{1,9})\b')
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def shard_name(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


@dataclass(frozen=True)
class Head:
    """The manifest's second line: enough to list, order and prune checkpoints."""

    save_id: str
    run_id: str | None
    step: int
    saved_ns: int
    ephemeral: bool
    node_local: bool
    ranks: int
    total_bytes: int
    branch: str | None = None  # If it names none, `Tree.branch_of` goes by its time.
    kept: bool = False  # Retention never removes it.
    audited: int | None = None  # The last step that an audit had followed. None with no audits.

    @property
    def unsharded(self) -> bool:
        return not self.ranks


class FileEntry(NamedTuple):
    size: int
    checksum: str


class Run(NamedTuple):
    """Consecutive ranks, each of which saved the next `rows` rows of a tensor."""

    first_rank: int
    ranks: int
    rows: int


class SavedRows(NamedTuple):
    """The rows of a tensor that one rank saved."""

    rank: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class Manifest:
    head: Head
    description: Description
    block_bytes: int
    specs: dict[str, TensorSpec]
    runs: dict[str, list[Run]]
    files: list[FileEntry]  # By rank.

    def pieces(self, name: str, start: int, stop: int) -> Iterator[SavedRows]:
        """The saved pieces that overlap these rows, at a cost that ignores all the others."""
        row = 0
        for first_rank, ranks, rows in self.runs[name] if start < stop else ():
            for index in range(max((start - row) // rows, 0), min(-((row - stop) // rows), ranks)):
                yield SavedRows(first_rank + index, row + index * rows, rows)
            row += ranks * rows

    def encode(self) -> bytes:
        about = self.description
        body = {
            "progress": asdict(about.progress) if about.progress else None,
            "config": about.config,
            "data": about.data,
            "environment": about.environment,
            "parts": about.parts,
            "block_bytes": self.block_bytes,
            "tensors": {
                name: {"shape": spec.shape, "dtype": spec.dtype, "runs": self.runs[name]}
                for name, spec in self.specs.items()
            },
            "files": {shard_name(rank): file._asdict() for rank, file in enumerate(self.files)},
        }
        body = spell_out_floats(body, lambda text: {_FLOAT: text})
        head = {"format": FORMAT, "format_version": VERSION, **asdict(self.head)}
        if self.head.branch is None:
            del head["branch"]
        if not self.head.kept:
            del head["kept"]
        if self.head.audited is None:
            del head["audited"]
        lines = [json.dumps(head)[1:-1], *(json.dumps({k: v})[1:-1] for k, v in body.items())]
        return seal((",\n".join(lines) + "}\n").encode())


def seal(rest: bytes) -> bytes:
    """Put the line of checksums before the rest of a manifest."""
    whole = checksum(rest)
    head = checksum(rest.partition(b"\n")[0])
    return f'{{"checksum": "{whole}", "head_checksum": "{head}",\n'.encode() + rest


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds or (type(value) is int and not 0 <= value < 1 << 63):
        raise ValueError(f"unexpected value {value!r:.40}")
    return value


def _parse_head(content: bytes) -> Head:
    first, line, _ = content[:MAX_HEAD_BYTES].split(b"\n", 2)
    sums = _FIRST_LINE.fullmatch(first)
    if not sums or sums[2].decode() != checksum(line):
        raise ValueError("its head fails its checksum")
    found = json.loads(b"{" + line[:-1] + b"}")
    if (found["format"], found["format_version"]) != (FORMAT, VERSION):
        raise ValueError("it names another format")
    if not (head := head_from(found)).ranks:
        raise ValueError("it has no shards")
    return head


def head_from(found: dict[str, Any]) -> Head:
    if not re.fullmatch(r"[0-9a-f]{32}", found["save_id"]):
        raise ValueError("its save id is malformed")
    return Head(
        save_id=found["save_id"],
        run_id=_typed(found["run_id"], str, type(None)),
        **{key: _typed(found[key], int) for key in ("step", "saved_ns", "ranks", "total_bytes")},
        **{key: _typed(found[key], bool) for key in ("ephemeral", "node_local")},
        branch=_typed(found.get("branch"), str, type(None)),
        kept=_typed(found.get("kept", False), bool),
        audited=_typed(found.get("audited"), int, type(None)),
    )


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")


def row_layout(spec: TensorSpec) -> tuple[int, int]:
    """A tensor's rows, and the bytes in each."""
    return spec.shape[0] if spec.shape else 1, math.prod(spec.shape[1:]) * DTYPES[spec.dtype][1]


def _float_or_object(found: dict[str, Any]) -> Any:
    spelt = len(found) == 1 and found.get(_FLOAT) in ("nan", "inf", "-inf")
    return float(found[_FLOAT]) if spelt else found


def _parse(content: bytes, location: str) -> Manifest:
    head = _parse_head(content)
    found = json.loads(content, object_hook=_float_or_object)
    _check_depth(found)
    listed = found["files"]
    if len(listed) != head.ranks or list(listed) != [shard_name(r) for r in range(head.ranks)]:
        raise ValueError("it lists files that are not this checkpoint's shards")
    files = [FileEntry(_typed(f["size"], int), _typed(f["checksum"], str)) for f in listed.values()]
    specs = {}
    runs = {}
    tensor_bytes = 0
    for name, tensor in found["tensors"].items():
        shape = tuple(_typed(length, int) for length in _typed(tensor["shape"], list))
        if _typed(tensor["dtype"], str) not in DTYPES:
            raise CheckpointError(
                f"{redact(location)} holds a tensor of dtype {tensor['dtype']!r:.40}, which this "
                "olmo-resume does not know. Upgrade olmo-resume to load it."
            )
        specs[name] = TensorSpec(shape, tensor["dtype"])
        runs[name] = [Run(*(_typed(number, int) for number in run)) for run in tensor["runs"]]
        rows, row_bytes = row_layout(specs[name])
        tensor_bytes += rows * row_bytes
        if sum(run.ranks * run.rows for run in runs[name]) != rows or not all(
            run.rows and run.first_rank + run.ranks <= head.ranks for run in runs[name]
        ):
            raise ValueError(f"the pieces of {name!r} do not cover it")
    if not tensor_bytes < head.total_bytes == sum(file.size for file in files):
        raise ValueError("its sizes do not add up")
    block_bytes = _typed(found["block_bytes"], int)
    if not 1 << 8 <= block_bytes <= 1 << 24:
        raise ValueError("its block size is out of range")
    progress = Progress(**{key: _typed(found["progress"][key], int) for key in _PROGRESS})
    if progress.step != head.step:
        raise ValueError("it names two steps")
    rest = (_typed(found[key], dict) for key in ("config", "data", "environment", "parts"))
    description = Description(progress, head.run_id, *rest)
    return Manifest(head, description, block_bytes, specs, runs, files)


def _refuse_newer(content: bytes, location: str) -> None:
    """A later version may be laid out in any way, so this comes before any check for damage."""
    found = _VERSION.search(content)
    if not found or int(found[1]) <= VERSION:
        return
    ours = content[: found.start(1)] + b"%d" % VERSION + content[found.end(1) :]
    if (int(found[1]) ^ VERSION).bit_count() == 1 and seal(ours.partition(b"\n")[2]) == ours:
        return  # One flipped bit in our own version number.
    raise CheckpointError(
        f"{redact(location)} has format version {int(found[1])}, and this olmo-resume reads "
        f"version {VERSION}. Upgrade olmo-resume to load it."
    )


def decode(content: bytes, location: str) -> Manifest:
    _refuse_newer(content, location)
    if len(content) > MAX_BYTES:
        raise blobs.damaged(location, f"is larger than a manifest may be ({MAX_BYTES:,} bytes)")
    if seal(content.partition(b"\n")[2]) != content:
        raise blobs.damaged(location, "fails its checksum")
    try:
        return _parse(content, location)
    except MALFORMED as error:
        problem = error if isinstance(error, ValueError) else repr(error)
        raise blobs.damaged(location, f"is not a valid manifest: {problem}") from None


def read_content(folder: str, limit_bytes: int = MAX_BYTES + 1) -> bytes:
    location = blobs.join(folder, MANIFEST)
    return blobs.read(location, 0, min(blobs.size(location), limit_bytes))


def read_manifest(folder: str) -> Manifest:
    return decode(read_content(folder), blobs.join(folder, MANIFEST))


def read_head(folder: str) -> Head | None:
    """The head alone, or None if it is missing, damaged or of a later version."""
    try:
        return _parse_head(read_content(folder, MAX_HEAD_BYTES))
    except (DamagedCheckpointError, *MALFORMED):
        return None
