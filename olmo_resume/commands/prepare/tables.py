"""Reads one column of a Parquet or Arrow file, a few rows at a time."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from olmo_resume.errors import DataError, require

_ROWS = 64
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}


def table_format(head: bytes) -> str | None:
    return next((name for magic, name in _SIGNATURES.items() if head.startswith(magic)), None)


def read_column(
    stream: io.BufferedReader, path: Path, column: str, *, seekable: bool
) -> Iterator[str | None]:
    require(f"Reading {path}", "pyarrow", "pyarrow")
    import pyarrow

    with ExitStack() as stack:
        file: Any = stream
        if not seekable:  # Both formats are read from their end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        try:
            for batch in _batches(file, path, column):
                (values := batch.column(column)).validate(full=True)
                for start in range(0, len(values), _ROWS):
                    rows = values.slice(start, _ROWS).cast(pyarrow.large_string())
                    yield from rows.to_pylist()
        except pyarrow.ArrowException as error:
            raise EOFError(str(error).splitlines()[0].rstrip(".")) from None
        except MemoryError:
            raise EOFError("it states a batch that is larger than the memory") from None


def _batches(file: Any, path: Path, column: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    file.seek(max(file.seek(0, io.SEEK_END) - len(_END_OF_STREAM), 0))
    tail = file.read()
    file.seek(0)
    head = file.read(4)
    file.seek(0)
    if head == b"PAR1":
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        table = parquet.ParquetFile(file, **options)
        _check_column(table.schema_arrow, path, column)
        yield from table.iter_batches(_ROWS * 4, columns=[column], use_threads=False)
    elif head == b"ARRO":
        _check_column((reader := ipc.open_file(file)).schema, path, column)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif tail != _END_OF_STREAM:  # The library takes one cut between batches for a shorter one.
        raise EOFError("it lacks the mark that ends an Arrow stream")
    else:
        _check_column((reader := ipc.open_stream(file)).schema, path, column)
        yield from reader


def _check_column(schema: Any, path: Path, column: str) -> None:
    from pyarrow import types

    if schema.names.count(column) != 1:
        names = ", ".join(ascii(name[:40]) for name in schema.names[:20]) or "none"
        raise DataError(
            f"{path} has {'several columns' if column in schema.names else 'no column'} named "
            f'"{column}" (its columns: {names}). Name the right one with --text-field.'
        )
    kind = schema.field(column).type
    stored = str(kind.value_type if types.is_dictionary(kind) else kind)
    if stored.removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise DataError(
            f'{path}: the column "{column}" holds {str(kind)[:60]}, not text. '
            "Name a column of strings with --text-field."
        )
