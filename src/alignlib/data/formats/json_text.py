"""The reader of JSON and JSON Lines. People save either under either suffix, so a file's opening decides."""

import itertools
import json
import re
from pathlib import Path
from typing import IO, Any, Literal

from alignlib.data.cells import JSON
from alignlib.data.files import (
    LARGEST_ROW,
    TOO_LARGE,
    Malformed,
    Reading,
    Rows,
    bounded_lines,
    numbered,
    open_text,
    suffix_of,
)
from alignlib.data.formats.json_shapes import has_anchor, is_message, listed_row, tables_in

LARGEST_OBJECT = 500_000_000  # characters, of a file that is one object and so is parsed whole

_BETWEEN_ROWS = re.compile(r"[\s\ufeff]*,?\s*")
_ARRAY_OPENING = re.compile(r"\[\s*")

# A row on each line; an array of rows; indented rows, one after another; or one object, which may hold tables.
Layout = Literal["lines", "array", "indented", "object"]


def rows(path: Path, reading: Reading) -> Rows:
    """Reads the rows of a file, or of its table called `reading.part`."""
    layout = _layout(path, reading)
    with open_text(path) as file:
        if layout == "lines":
            yield from _lines(file, reading)
        elif layout == "object":
            yield from _object(file, reading, may_be_line=suffix_of(path) != ".json")
        else:
            yield from _values(file, reading, in_array=layout == "array")


def parts(path: Path, reading: Reading) -> dict[str, bool]:
    """The keys under which a file that is one object holds tables, and whether each has a known column."""
    if _layout(path, reading) != "object":
        return {}
    with open_text(path) as file:
        tables = tables_in(_whole(file)[1], reading, may_be_line=False)
    return {key: has_anchor(next(table, None), reading) for key, table in tables.items() if key is not None}


def _layout(path: Path, reading: Reading) -> Layout:
    with open_text(path) as file:
        head = file.read(LARGEST_ROW + 1)
    is_cut, head = len(head) > LARGEST_ROW, head.lstrip()
    if bracket := _ARRAY_OPENING.match(head):
        try:
            if not is_message(JSON.raw_decode(head, bracket.end())[0], reading):
                return "array"
        except (ValueError, RecursionError):
            return "array"
    try:
        end = JSON.raw_decode(head)[1]
    except (ValueError, RecursionError) as error:
        is_object = head.startswith("{\n") or (head.startswith("{") and is_cut and _ran_out(error, len(head)))
        return "object" if is_object else "lines"
    if head.startswith("{") and not head[end:].strip() and not is_cut:
        return "object"
    return "indented" if "\n" in head[:end] else "lines"


def _ran_out(error: Exception, end: int) -> bool:
    """Whether parsing failed only because the text was cut off at `end`, perhaps in the middle of a word."""
    return "Unterminated" in str(error) or getattr(error, "pos", 0) > end - len("-Infinity")


def _not_json(error: Exception) -> str:
    why = error.msg if isinstance(error, json.JSONDecodeError) else "it is nested too deeply, or has a huge number"
    return f"not valid JSON ({why}). The file must hold one object per line, or one array of objects."


def _lines(file: IO[str], reading: Reading) -> Rows:
    for number, line in enumerate(bounded_lines(file), 1):
        if not line.isspace():
            try:
                row = JSON.decode(line.removeprefix("\ufeff"))  # files that are joined keep their byte-order marks
            except (ValueError, RecursionError) as error:
                row = Malformed(_not_json(error))
            yield f"line {number}", listed_row(row, reading) if isinstance(row, list) else row


def _values(file: IO[str], reading: Reading, in_array: bool) -> Rows:
    """Reads values one by one, wherever their lines end. `json.load` would hold the whole file in memory."""
    text, at = "", 0
    while in_array and file.read(1).isspace():  # up to and with the opening bracket
        pass
    for number in itertools.count(1):
        if len(text) - at <= LARGEST_ROW:
            text, at = text[at:] + file.read(2 * LARGEST_ROW), 0
        between = _BETWEEN_ROWS.match(text, at)
        assert between
        at = between.end()
        if text.startswith("]", at) if in_array else at == len(text):
            if text[at + 1 :].strip():
                where = f"after row {number - 1}"
                raise Malformed(f"{where}: more follows the array's end. Keep one array, or one object per line.")
            return
        try:
            row, end = JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            large = len(text) - at > LARGEST_ROW and _ran_out(error, at + LARGEST_ROW)
            raise Malformed(f"row {number}: {TOO_LARGE if large else _not_json(error)}") from error
        if end - at > LARGEST_ROW:
            raise Malformed(f"row {number}: {TOO_LARGE}")
        at = end
        yield f"row {number}", listed_row(row, reading) if isinstance(row, list) else row


def _object(file: IO[str], reading: Reading, may_be_line: bool) -> Rows:
    """Reads a file that is one object: a table, tables under keys, or a single row."""
    place, value, size = _whole(file)
    tables = tables_in(value, reading, may_be_line)
    if reading.part in tables:
        yield from numbered(tables[reading.part])
    elif len(tables) == 1:
        yield from numbered(next(iter(tables.values())))
    elif tables:
        raise Malformed(f"{place}: it holds the tables {', '.join(map(str, tables))}. Rename the file to .json.")
    elif size > LARGEST_ROW:
        raise Malformed(f"{place}: {TOO_LARGE}")
    else:
        yield place, value


def _whole(file: IO[str]) -> tuple[str, dict[str, Any], int]:
    """The place, the value and the size of the object that fills a file."""
    text = file.read(LARGEST_OBJECT + 1)
    start = text.index("{")
    place = "line " + str(text.count("\n", 0, start) + 1)
    if len(text) > LARGEST_OBJECT:
        raise Malformed(
            f"{place}: a file that is one object may have {LARGEST_OBJECT:,} characters, and a row {LARGEST_ROW:,}. "
            "Save it with one row per line, or as Parquet."
        )
    try:
        value, end = JSON.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        where = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else place
        raise Malformed(f"{where}: {_not_json(error)}") from error
    if text[end:].strip():  # it was only the first row, and too long to end within the file's opening
        raise Malformed(f"{place}: {TOO_LARGE}")
    return place, value, end - start
