"""Reads the columns that hold a Parquet or Arrow file's documents, a few rows at a time."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from olmo_resume.commands.prepare.records import columns_to_read, what_is_sought
from olmo_resume.errors import DataError, require

_ROWS = 64
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}


def table_format(head: bytes) -> str | None:
    return next((name for magic, name in _SIGNATURES.items() if head.startswith(magic)), None)


def read_rows(
    stream: io.BufferedReader, path: Path, field: str | None, *, seekable: bool
) -> Iterator[tuple[object, str]]:
    """Each row, and where it is."""
    require(f"Reading {path}", "pyarrow", "pyarrow")
    import pyarrow

    with ExitStack() as stack:
        file: Any = stream
        if not seekable:  # Both formats are read from their end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        try:
            rows = (row for batch in _batches(file, path, field) for row in _rows(batch))
            for number, row in enumerate(rows, 1):
                yield row, f"{path}, row {number}"
        except pyarrow.ArrowException as error:
            raise EOFError(str(error).splitlines()[0].rstrip(".")) from None
        except MemoryError:
            raise EOFError("it states a batch that is larger than the memory") from None


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    batch.validate(full=True)
    names = batch.schema.names
    for start in range(0, len(batch), _ROWS):
        columns = map(_values, batch.slice(start, _ROWS).columns)
        yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _values(column: Any) -> list[Any]:
    import pyarrow
    from pyarrow import types

    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        return column.cast(pyarrow.large_string()).to_pylist()
    if not types.is_nested(kind):
        return column.to_pylist()
    item = getattr(kind, "value_type", kind)
    if types.is_integer(item) or types.is_floating(item) or types.is_boolean(item):
        return [
            row.values.to_numpy(zero_copy_only=False) if row.is_valid else None for row in column
        ]
    return list(map(_without_nulls, column.to_pylist()))


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _batches(file: Any, path: Path, field: str | None) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    file.seek(max(file.seek(0, io.SEEK_END) - len(_END_OF_STREAM), 0))
    tail = file.read()
    file.seek(0)
    head = file.read(4)
    file.seek(0)
    if head == b"PAR1":
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        table = parquet.ParquetFile(file, **options)
        columns = _columns(table.schema_arrow, path, field)
        yield from table.iter_batches(_ROWS * 4, columns=columns, use_threads=False)
    elif head == b"ARRO":
        columns = _columns((reader := ipc.open_file(file)).schema, path, field)
        yield from (reader.get_batch(n).select(columns) for n in range(reader.num_record_batches))
    elif tail != _END_OF_STREAM:  # The library takes one cut between batches for a shorter one.
        raise EOFError("it lacks the mark that ends an Arrow stream")
    else:
        columns = _columns((reader := ipc.open_stream(file)).schema, path, field)
        yield from (batch.select(columns) for batch in reader)


def _columns(schema: Any, path: Path, field: str | None) -> list[str]:
    wanted = columns_to_read(schema.names, field)
    twice = [name for name in wanted if schema.names.count(name) > 1]
    if twice or not wanted:
        names = ", ".join(ascii(name[:40]) for name in schema.names[:20]) or "none"
        fault = f"no column for a {what_is_sought(field)}"
        raise DataError(
            f"{path} has {f'several columns named {twice[0]!a}' if twice else fault} "
            f"(its columns: {names}). Name the right one with --text-field."
        )
    return wanted
