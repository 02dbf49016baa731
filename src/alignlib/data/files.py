"""Readers of the text formats: JSON, JSON Lines, CSV, TSV and plain text. `READERS` maps each suffix to one.

We parse them ourselves because Arrow and pandas guess types, which turns a prompt such as 2024-01-01 or 007 into
something else, and because they cannot say on which line a file went wrong.
"""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from alignlib.core.errors import UserError

# Pairs of an origin and a raw row. A row that cannot be parsed, but can be skipped, is a `Malformed` with the reason.
Rows = Iterator[tuple[str, Any]]

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines; a title may stand above the header
LARGEST_ROW = 4_000_000  # characters, or about a million tokens
TOO_LARGE = f"a row may have {LARGEST_ROW:,} characters, and this one has more. Split it, or remove it."
PASSAGE = 4096  # the characters of a document that are read at a time


class Malformed(Exception):
    """A row that cannot be read. The message says why and how to fix it, and the catcher adds the file and line."""


class Passage(NamedTuple):
    """A piece of a text file that is one long document, as language modelling reads it."""

    text: str
    opens: bool  # it is the document's first
    closes: bool  # it is the document's last


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_file(path: Path, columns: Collection[str], as_document: bool) -> Rows:
    """Yields the rows of a text file, which may be gzipped.

    `columns` are the lower-case names by which a table's header is recognised. With `as_document`, a `.txt` file gives
    the passages of one document instead of a row for each line.
    """
    opener: Callable[..., IO[str]] = gzip.open if path.suffix.lower() == ".gz" else open
    reader = _passages if as_document and suffix_of(path) == ".txt" else READERS[suffix_of(path)]
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for place, row in reader(file, columns):
                yield f"{path}, {place}", row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    except Malformed as error:
        raise UserError(f"{path}, {error}") from error


def _bounded_lines(file: IO[str]) -> Iterator[str]:
    """A file's lines. One that is too large is refused before all of it is in memory."""
    for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise Malformed(f"line {number}: {TOO_LARGE}")
        yield line


def _not_json(error: Exception) -> str:
    why = error.msg if isinstance(error, json.JSONDecodeError) else "it is nested too deeply, or has a huge number"
    return f"not valid JSON ({why}). The file must hold one object per line, or one array of objects."


def _json(file: IO[str], _: Collection[str]) -> Rows:
    """Reads one array of objects, or one object per line. People save both under either suffix."""
    while (first := file.read(1)).isspace():
        pass
    if first == "[":
        yield from _json_array(file)
        return
    file.seek(0)
    for number, line in enumerate(_bounded_lines(file), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                row = Malformed(_not_json(error))
            yield f"line {number}", row


def _json_array(file: IO[str]) -> Rows:
    """Reads an array row by row, after its opening bracket. `json.load` would hold the whole file in memory."""
    decoder, text, at = json.JSONDecoder(), "", 0
    for number in itertools.count(1):
        if len(text) - at <= LARGEST_ROW:
            text, at = text[at:] + file.read(2 * LARGEST_ROW), 0
        between = _BETWEEN_ROWS.match(text, at)
        assert between
        if text.startswith("]", at := between.end()):
            if text[at + 1 :].strip():
                raise Malformed(f"row {number}: more follows the array's end. Keep one array, or one object per line.")
            return
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            ran_out = "Unterminated" in str(error) or getattr(error, "pos", 0) > at + LARGEST_ROW
            large = ran_out and len(text) - at > LARGEST_ROW
            raise Malformed(f"row {number}: {TOO_LARGE if large else _not_json(error)}") from error
        if end - at > LARGEST_ROW:
            raise Malformed(f"row {number}: {TOO_LARGE}")
        at = end
        yield f"row {number}", row


_BETWEEN_ROWS = re.compile(r"\s*,?\s*")


def _lines(file: IO[str], _: Collection[str]) -> Rows:
    """Reads each line that is not blank as a row with one column, `text`."""
    for number, line in enumerate(_bounded_lines(file), 1):
        if line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def _passages(file: IO[str], _: Collection[str]) -> Rows:
    """Reads a document in pieces. Each ends before a space between two words, where tokenizers split anyway."""
    text, line = file.read(PASSAGE), 1
    opens = True
    while text:
        following = file.read(PASSAGE)
        words = re.match(r".*\w(?= \w)", text, re.DOTALL) if following else None
        cut = words.end() if words else len(text)
        yield f"line {line}", Passage(text[:cut], opens, closes=not following)
        text, line, opens = text[cut:] + following, line + text.count("\n", 0, cut), False


def _table(file: IO[str], columns: Collection[str]) -> Rows:
    """Reads CSV or TSV. Every cell stays text."""
    lines = _bounded_lines(file)
    opening = list(itertools.islice(lines, HEADER_WITHIN))
    if not opening:
        return
    csv.field_size_limit(LARGEST_ROW)
    above, separator = _find_header(opening, columns)
    spaced = f"{separator} " in opening[above]  # then a space after a separator is not part of the cell
    reader = csv.reader(
        itertools.chain(opening[above:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    number = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        if repeated := {name for name in header if name and header.count(name) > 1}:
            raise Malformed(f"line {number}: two columns are called {min(repeated)}. Rename one.")
        number = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                fix = f"Put text that holds {separator!r} in double quotes."
                yield f"line {number}", Malformed(f"{len(cells)} cells under {len(header)} column names. {fix}")
            elif any(cell.strip() for cell in cells):
                named = itertools.zip_longest(header, cells, fillvalue="")
                yield f"line {number}", {name: cell for name, cell in named if name}
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise Malformed(f"line {number}: {error}. Close each quoted cell, and double the quotes inside it.") from error


def _find_header(lines: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names a known column, and the separator that splits it so."""
    for index, line in enumerate(lines):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if any(name.strip().lower() in columns for name in next(csv.reader([line], delimiter=separator), [])):
                return index, separator
    first = next((line.strip() for line in lines if line.strip()), "")
    raise Malformed(
        f"lines 1 to {len(lines)}: no header names a column such as prompt or text; the file starts with "
        f"{first[:80]!r}. Set data.columns.prompt to the column that holds the prompts."
    )


READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _lines}
