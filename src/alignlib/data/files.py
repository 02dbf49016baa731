"""What the readers of all formats share: raw rows, their limits, and opening a file that may be compressed."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

# Pairs of an origin and a raw row. A row that cannot be parsed, but can be skipped, is a `Malformed` with the reason.
Rows = Iterator[tuple[str, Any]]

LARGEST_ROW = 4_000_000  # characters, or about a million tokens
TOO_LARGE = f"a row may have {LARGEST_ROW:,} characters, and this one has more. Split it, or remove it."


class Malformed(Exception):
    """A row that cannot be read. The message says why and how to fix it, and the catcher adds the file and line."""


class RepeatedHeader(Malformed):
    """Stands for a table's header that comes again, as where exports were joined. It is counted, and stops no run."""


class Passage(NamedTuple):
    """A piece of a text file that is one long document, as language modelling reads it."""

    text: str
    opens: bool  # it is the document's first
    closes: bool  # it is the document's last


@dataclass(frozen=True)
class Reading:
    """What a format's reader is told besides the file. `Reader` makes it. Column names are in lower case."""

    anchors: frozenset[str]  # the columns of which every usable row has one, such as `prompt`
    known: frozenset[str]  # those, and every other column that has a role, such as `label`
    named: frozenset[str] = frozenset()  # the columns that the user has named
    as_document: bool = False  # a `.txt` file is one document, not a row per line
    part: str | None = None  # the sheet or key to read, of a file that holds several tables


def folded(name: Any) -> str:
    """A column's name as it is compared. A byte-order mark precedes it where files were joined end to end."""
    return str(name).lstrip("\ufeff").strip().lower()


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def uncompressed(path: Path) -> Path:
    """A file's path without the suffix of its compression, if it has one."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, in lower case."""
    return uncompressed(path).suffix.lower()


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file for reading from start to end, decompressed as its suffix says."""
    decompressing = COMPRESSIONS.get(path.suffix.lower())
    return decompressing(path) if decompressing else path.open("rb")


def open_text(path: Path) -> IO[str]:
    """Opens a file as UTF-8 text, with line feeds for all line ends."""
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy if it is compressed. It is for formats that are not read in order."""
    if uncompressed(path) == path:
        yield path
        return
    with open_bytes(path) as file, tempfile.NamedTemporaryFile(suffix=suffix_of(path)) as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """A file's lines. One that is too large is refused before all of it is in memory."""
    for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise Malformed(f"line {number}: {TOO_LARGE}")
        yield line


def numbered(rows: Iterable[Any], first: int = 1, may_be_large: bool = True) -> Rows:
    """Gives each row its number, and refuses one that is too large."""
    for number, row in enumerate(rows, first):
        if may_be_large and _characters(row) > LARGEST_ROW:
            raise Malformed(f"row {number}: {TOO_LARGE}")
        yield f"row {number}", row


def _characters(value: Any) -> int:
    """The size of a value: the characters of its texts, plus one for each other scalar."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else 1
