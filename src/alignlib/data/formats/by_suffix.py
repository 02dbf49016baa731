"""The reader for each suffix. A reader yields each row after its place, such as "line 3"."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from alignlib.core.errors import UserError, first_line
from alignlib.data.files import Malformed, Reading, Rows, suffix_of
from alignlib.data.formats import arrow, delimited, excel, json_text, plain_text

READERS: dict[str, Callable[[Path, Reading], Rows]] = {
    ".jsonl": json_text.rows,
    ".ndjson": json_text.rows,
    ".json": json_text.rows,
    ".csv": delimited.rows,
    ".tsv": delimited.rows,
    ".txt": plain_text.rows,
    ".parquet": arrow.parquet_rows,
    ".arrow": arrow.ipc_rows,
    ".xlsx": excel.rows,
}
# For the formats whose files may hold several tables: each table's name, and whether it has a known column.
PARTS: dict[str, Callable[[Path, Reading], dict[str, bool]]] = {".json": json_text.parts, ".xlsx": excel.parts}


def read_file(path: Path, reading: Reading) -> Rows:
    """Yields the rows of a file, each after its origin."""
    name = str(path)
    with blamed(name):
        for place, row in READERS[suffix_of(path)](path, reading):
            yield f"{name}, {place}", row


def parts_of(path: Path, reading: Reading) -> dict[str, bool]:
    """The names of a file's sheets or keys that hold a table, and whether each has a known column."""
    with blamed(str(path)):
        return PARTS[suffix_of(path)](path, reading) if suffix_of(path) in PARTS else {}


@contextmanager
def blamed(name: str) -> Iterator[None]:
    """Turns a failure to read into an error that names the source."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} cannot be read: {first_line(error)}") from error
    except Malformed as error:
        raise UserError(f"{name}, {error}") from error
