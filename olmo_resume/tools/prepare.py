"""Turns text into OLMo's token files."""

import codecs
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from rich import progress
from rich.console import Console

from olmo_resume.data.documents import SEPARATORS, Piece, ReadOptions, read_pieces
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import DataError, StorageError, UserError
from olmo_resume.storage.files import Lock, locking, sync_files, sync_folder
from olmo_resume.storage.threads import ThreadPool

_GROUP_CHARACTERS = 2 << 20
_PARTS = "part-[0-9][0-9][0-9][0-9][0-9]*.npy"


@dataclass(frozen=True)
class Prepared:
    """What was written, and the settings that a config needs to train on it."""

    paths: list[Path]
    documents: int
    tokens: int
    dtype: str
    tokenizer: str
    vocab_size: int
    eos_id: int
    pad_id: int

    def config_lines(self) -> str:
        def quoted(text: object) -> str:
            return json.dumps(str(text).replace("${", "\\${"), ensure_ascii=False)

        return "\n".join(
            [
                "model:",
                f"  vocab_size: {self.vocab_size}",
                f"  embedding_size: {-(-self.vocab_size // 128) * 128}",
                f"  eos_token_id: {self.eos_id}",
                f"  pad_token_id: {self.pad_id}",
                "tokenizer:",
                f"  identifier: {quoted(self.tokenizer)}",
                "data:",
                f"  memmap_dtype: {self.dtype}",
                "  paths:",
                *(f"    - {quoted(path)}" for path in self.paths),
            ]
        )


def prepare(
    inputs: Sequence[Path],
    tokenizer: str,
    output: Path,
    *,
    text_field: str = "text",
    split: str = "file",
    encoding: str | None = None,
    eos_id: int | None = None,
    part_tokens: int = 1 << 29,
    overwrite: bool = False,
) -> Prepared:
    """Write each document's tokens and an EOS to `output/part-NNNNN.npy`, in the inputs' order.

    The bytes depend on the arguments alone. No part appears until all are complete.
    """
    output, reading = Path(output).expanduser(), ReadOptions(text_field, split, encoding)
    _check_options(reading, part_tokens, output, overwrite)
    files = _list_files(inputs, output)
    encoder = load_tokenizer(tokenizer)
    eos_id = encoder.eos_id if eos_id is None else eos_id
    if eos_id is None or not 0 <= eos_id < encoder.vocab_size:
        raise UserError(
            f"Pass --eos-id with the token that ends a document in {tokenizer}: "
            f"an id from 0 to {encoder.vocab_size - 1}."
        )
    dtype = "uint16" if encoder.vocab_size <= 1 << 16 else "uint32"
    documents = tokens = 0
    with _staged(output) as stage, _progress_bar(files) as counted:
        pieces = (piece for file in files for piece in read_pieces(file, reading, counted))
        for ids, ended in _tokenized(pieces, encoder, eos_id, dtype):
            _append(stage, ids, tokens, part_tokens)
            documents, tokens = documents + ended, tokens + len(ids)
        if not documents:
            raise DataError(f"There is no text in {files[0]} or any other input. Check them.")
        paths = [output / path.name for path in sorted(stage.glob(_PARTS))]
    pad_id = eos_id if encoder.pad_id is None else encoder.pad_id
    return Prepared(paths, documents, tokens, dtype, tokenizer, encoder.vocab_size, eos_id, pad_id)


def _check_options(reading: ReadOptions, part_tokens: int, output: Path, overwrite: bool) -> None:
    if reading.split not in SEPARATORS:
        raise UserError(f"--split must be one of {', '.join(SEPARATORS)}.")
    if part_tokens < 1:
        raise UserError("--part-tokens must be at least 1.")
    try:
        "".encode(codecs.lookup(reading.encoding or "utf-8").name)
    except LookupError:
        raise UserError(f"There is no encoding {reading.encoding!r}. Try cp1252.") from None
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Give --output a folder.")
    if not overwrite and any(output.glob(_PARTS)):
        raise UserError(
            f"{output} already holds token files, which a run may depend on. "
            "Choose another --output, or pass --overwrite."
        )


def _list_files(inputs: Sequence[Path], output: Path) -> list[Path]:
    files = []
    for path in (Path(each).expanduser() for each in inputs):
        if not path.exists():
            raise DataError(f"{path} does not exist. Give text or JSONL files, or their folders.")
        if not path.is_dir():
            files.append(path)
            continue
        for file in sorted(path.rglob("*")):
            hidden = any(name.startswith(".") for name in file.relative_to(path).parts)
            ours = file.match(_PARTS) and file.parent.resolve() == output.resolve()
            if not (file.is_dir() or hidden or ours):
                files.append(file)
    if not files:
        raise DataError("The inputs hold no files. Give text or JSONL files, or their folders.")
    return files


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, characters = [], 0
    for piece in pieces:
        group.append(piece)
        characters += len(piece.text) + 64  # Many tiny documents take room too.
        if characters >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _tokenized(
    pieces: Iterable[Piece], encoder: Tokenizer, eos_id: int, dtype: str
) -> Iterator[tuple[np.ndarray, int]]:
    """Each group's ids, and how many documents end in it."""

    def encode(group: list[Piece]) -> tuple[np.ndarray, int]:
        ids: list[int] = []
        texts = [piece.text for piece in group]
        for piece, encoded in zip(group, encoder.encode_batch(texts), strict=True):
            ids += encoded
            if piece.ends_document:
                ids.append(eos_id)
        return np.array(ids, dtype), sum(piece.ends_document for piece in group)

    # The tokenizer spreads a group over every core. These threads keep it fed meanwhile.
    pool, waiting = ThreadPool(2), deque[Future[tuple[np.ndarray, int]]]()
    try:
        for group in _groups(pieces):
            waiting.append(pool.submit(encode, group))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.close(wait_seconds=60)  # Python must not exit while the tokenizer runs.


def _append(stage: Path, ids: np.ndarray, written: int, part_tokens: int) -> None:
    while len(ids):
        number, filled = divmod(written, part_tokens)
        head, ids = ids[: part_tokens - filled], ids[part_tokens - filled :]
        with (stage / f"part-{number:05d}.npy").open("ab") as file:
            file.write(head.data)
        written += len(head)


@contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """A hidden folder whose parts become the output's if the block succeeds."""
    fresh = not output.exists()
    stage = output.with_name(f".{output.name}.prepare") if fresh else output / ".prepare"
    with ExitStack() as stack:
        try:
            stage.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(locking(stage))
        except OSError as error:
            raise UserError(
                f"Cannot write to {output}: {error.strerror}. Check --output."
            ) from None
        if lock is Lock.BUSY:
            raise UserError(f"Another prepare is writing to {output}. Wait for it.")
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        try:
            for leftover in stage.glob(_PARTS):
                leftover.unlink()
            yield stage
            _publish(stage, output, fresh)
        except OSError as error:
            raise StorageError(f"Cannot write to {output}: {error.strerror}. Free space.") from None


def _publish(stage: Path, output: Path, fresh: bool) -> None:
    sync_files(stage)
    if fresh:
        stage.rename(output)
        return sync_folder(output.parent)
    # The first part goes first and comes back last, so a kill leaves no set that looks whole.
    for old in sorted(output.glob(_PARTS)):
        old.unlink()
    for part in sorted(stage.glob(_PARTS), reverse=True):
        part.rename(output / part.name)
    sync_folder(output)


@contextmanager
def _progress_bar(files: list[Path]) -> Iterator[Callable[[BinaryIO], BinaryIO]]:
    """Give a function that wraps a file, so that reading it moves the bar."""
    console, total_bytes = Console(stderr=True), 0
    for file in files:
        with suppress(OSError):  # Reading it gives the better message.
            total_bytes += file.stat().st_size
    columns = [*progress.Progress.get_default_columns(), progress.TransferSpeedColumn()]
    bar = progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task("Tokenizing", total=total_bytes or None)
    with bar if console.is_terminal else nullcontext():
        yield lambda file: bar.wrap_file(file, total_bytes or 1, task_id=task)
