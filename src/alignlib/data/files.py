"""Text formats, read value for value.

Arrow and pandas guess types, which turns a prompt such as 2024-01-01 or 007 into something else, and they cannot
say on which line a file went wrong.
"""

import csv
import gzip
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from alignlib.core.errors import UserError

Rows = Iterator[tuple[str, Any]]  # where a row stands, and the row

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines; a title may stand above the header


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_file(path: Path, prompt_columns: Collection[str]) -> Rows:
    """`prompt_columns` are the names, in lower case, by which a table's header is recognised."""
    opener: Callable[..., IO[str]] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for place, row in READERS[suffix_of(path)](file, prompt_columns):
                yield f"{path}, {place}", row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from error
    except (OSError, EOFError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    except _Malformed as error:
        raise UserError(f"{path}, {error}") from error


class _Malformed(Exception):
    pass


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _Malformed(
            f"line {first_line + error.lineno - 1}: not valid JSON ({error.msg} at column {error.colno}). "
            "The file must hold one object per line, or one array of objects."
        ) from error


def _json(file: IO[str], _: Collection[str]) -> Rows:
    """One array or one object per line: people save both under either suffix."""
    for number, line in enumerate(file, 1):
        if line.lstrip().startswith("["):
            yield from ((f"row {index}", row) for index, row in enumerate(_parse_json(line + file.read(), number), 1))
        elif line.strip():
            yield f"line {number}", _parse_json(line.rstrip(), number)


def _lines(file: IO[str], _: Collection[str]) -> Rows:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


def _table(file: IO[str], prompt_columns: Collection[str]) -> Rows:
    opening = list(itertools.islice(file, HEADER_WITHIN))
    if not opening:
        return
    above, separator = _find_header(opening, prompt_columns)
    csv.field_size_limit(2**31 - 1)
    spaced = f"{separator} " in opening[above]  # then such a space is layout, and not the start of a prompt
    reader = csv.reader(
        itertools.chain(opening[above:], file), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    number = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        if repeated := {name for name in header if name and header.count(name) > 1}:
            raise _Malformed(f"line {number}: two columns are called {min(repeated)}. Rename one.")
        number = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _Malformed(
                    f"line {number}: {len(cells)} cells under {len(header)} column names. "
                    f"Put text that holds {separator!r} in double quotes."
                )
            if any(cell.strip() for cell in cells):
                named = itertools.zip_longest(header, cells, fillvalue="")
                yield f"line {number}", {name: cell for name, cell in named if name}
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise _Malformed(f"line {number}: {error}. Close each quoted cell, and double the quotes inside it.") from error


def _find_header(lines: list[str], prompt_columns: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names a prompt column, and the separator under which it does."""
    for index, line in enumerate(lines):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if any(
                name.strip().lower() in prompt_columns for name in next(csv.reader([line], delimiter=separator), [])
            ):
                return index, separator
    first = next((line.strip() for line in lines if line.strip()), "")
    raise _Malformed(
        f"lines 1 to {len(lines)}: no header names a column {' or '.join(prompt_columns)}; the file starts with "
        f"{first[:80]!r}. Set data.columns.prompt to the column that holds the prompts."
    )


READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _lines}
