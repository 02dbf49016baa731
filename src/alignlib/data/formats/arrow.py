"""The readers of Parquet and of Arrow's own files, which `save_to_disk` writes."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError, first_line
from alignlib.data.cells import JSON, tidied
from alignlib.data.files import LARGEST_ROW, Reading, Rows, folded, numbered, open_bytes, unpacked

BATCH = 1024  # the rows that become Python objects at a time


def parquet_rows(path: Path, reading: Reading) -> Rows:
    """Reads a Parquet file."""
    import pyarrow.parquet

    try:
        with path.open("rb") as file:  # pandas gives a name such as a.parquet.gz to a file that is compressed inside
            is_plain = file.read(4) == b"PAR1"
        with nullcontext(path) if is_plain else unpacked(path) as plain, pyarrow.parquet.ParquetFile(plain) as table:
            yield from _rows(table.iter_batches(BATCH), reading)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from error


def ipc_rows(path: Path, reading: Reading) -> Rows:
    """Reads a file in Arrow's streaming format."""
    import pyarrow.ipc

    try:
        with open_bytes(path) as file:
            batches = pyarrow.ipc.open_stream(file)
            slices = (batch.slice(start, BATCH) for batch in batches for start in range(0, len(batch), BATCH))
            yield from _rows(slices, reading)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as an Arrow stream: {first_line(error)}") from error


def _rows(batches: Iterator[Any], reading: Reading) -> Rows:
    first = 1
    for batch in batches:
        names = batch.schema.names
        columns = [
            _values(column, folded(name) in reading.known) for name, column in zip(names, batch.columns, strict=True)
        ]
        rows = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
        yield from numbered(rows, first, may_be_large=batch.nbytes > LARGEST_ROW)
        first += len(batch)


def _values(column: Any, has_role: bool) -> list[Any]:
    """A column as Python's values. In one that has a role, maps and JSON texts become the objects they stand for."""
    try:
        if has_role and {"map", "arrow.json"}.intersection(_kinds(column.type)):
            values = [_value(scalar, has_role) for scalar in column]
        else:
            values = column.to_pylist()
    except (OverflowError, ValueError):
        values = [_value(scalar, has_role) for scalar in column]
    return values if _is_tidy(column) else list(map(tidied, values))


def _is_tidy(column: Any) -> bool:
    """Whether a column surely has no NaN and no null in an object, which saves a pass over its values."""
    from pyarrow import types

    kind = column.type
    if types.is_struct(kind):
        return all(not field.null_count and _is_tidy(field) for field in column.flatten())
    if types.is_list(kind) or types.is_large_list(kind):
        return _is_tidy(column.flatten())
    return types.is_string(kind) or types.is_large_string(kind) or types.is_integer(kind) or types.is_boolean(kind)


def _kinds(kind: Any) -> Iterator[str]:
    """The names of an Arrow type and of all those inside it."""
    yield getattr(kind, "extension_name", None) or str(kind).partition("<")[0]
    for at in range(kind.num_fields):
        yield from _kinds(kind.field(at).type)


def _value(scalar: Any, has_role: bool) -> Any:
    """One value, converted part by part. A time that Python cannot hold stays the number that is stored."""
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(inner, has_role) for name, inner in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return {str(entry[0].as_py()): _value(entry[1], has_role) for entry in scalar.values}
    if isinstance(scalar, pyarrow.ListScalar):
        return [_value(inner, has_role) for inner in scalar.values]
    if has_role and getattr(scalar.type, "extension_name", None) == "arrow.json":
        try:
            return JSON.decode(scalar.as_py())
        except (ValueError, RecursionError):
            return scalar.as_py()
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):
        if pyarrow.types.is_temporal(scalar.type):
            return scalar.value
        raise
