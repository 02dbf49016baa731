"""The reader of Excel workbooks. Cells become text, as they are in a CSV file."""

import datetime
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError, first_line
from alignlib.data.files import LARGEST_ROW, TOO_LARGE, Malformed, Reading, Rows, unpacked
from alignlib.data.formats.headers import (
    HEADER_WITHIN,
    Cells,
    check_distinct,
    checked_header,
    header_index,
    named_rows,
)


class _Unusable(str):
    """Stands for a cell that has no value to read. Its text is the reason."""


def parts(path: Path, reading: Reading) -> dict[str, bool]:
    """The name of each visible sheet that is not empty, and whether it has a known column."""
    found = {}
    with unpacked(path) as plain, _workbook(plain, path) as book:
        for sheet in book.worksheets:
            with closing(_records(sheet, plain, path)) as records:
                opening = list(itertools.islice(records, HEADER_WITHIN))
                is_filled = any(map(any, itertools.chain(opening, records)))
            if sheet.sheet_state == "visible" and is_filled:
                found[sheet.title] = header_index(opening, reading) is not None
    return found


def rows(path: Path, reading: Reading) -> Rows:
    """Reads the sheet that `reading.part` names. Without one, the workbook is empty."""
    if reading.part is None:
        return
    with (
        unpacked(path) as plain,
        _workbook(plain, path) as book,
        closing(_records(book[reading.part], plain, path)) as records,
    ):
        opening = list(itertools.islice(records, HEADER_WITHIN))
        above = checked_header(opening, reading, "row")
        check_distinct(opening[above], f"row {above + 1}")
        below = enumerate(itertools.chain(opening[above + 1 :], records), above + 2)
        placed = ((f"sheet {reading.part}, row {number}", cells) for number, cells in below)
        for place, row in named_rows(opening[above], placed, opening[:above], "Give each column a name."):
            yield place, row if isinstance(row, Malformed) else _usable(row, reading)


def _usable(row: dict[str, str], reading: Reading) -> dict[str, str] | Malformed:
    """A row with a cell that has no value is malformed only if that column has a role."""
    for name, cell in row.items():
        if isinstance(cell, _Unusable):
            if name.lower() in reading.known:
                return Malformed(f"{name} {cell}")
            row[name] = ""
    return row


@contextmanager
def _workbook(plain: Path, path: Path, computed: bool = False) -> Iterator[Any]:
    """Opens `plain`, which is `path` decompressed. With `computed`, formulas give their stored results."""
    import openpyxl

    with plain.open("rb") as file:
        with _reported(path):
            book = openpyxl.load_workbook(file, read_only=True, data_only=computed, keep_links=False)
        with closing(book):
            yield book


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on the errors of zipfile, of the XML parser and of its own lookups
        raise UserError(f"{path} cannot be read as an Excel workbook: {first_line(error)}") from error


def _cells(sheet: Any, path: Path) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the table short
    with _reported(path):
        yield from sheet.iter_rows()


def _results(title: str, plain: Path, path: Path) -> Any:
    with _workbook(plain, path, computed=True) as book:
        yield from enumerate(_cells(book[title], path))


def _records(sheet: Any, plain: Path, path: Path) -> Any:
    """Yields the `Cells` of each row. The sheet is read a second time, for results, only if it has formulas."""
    with closing(_results(sheet.title, plain, path)) as results:
        for at, row in enumerate(_cells(sheet, path)):
            cells: Cells = list(map(_text, row))
            if formulas := [column for column, cell in enumerate(row) if cell.data_type == "f"]:
                computed = next(found for number, found in results if number == at)
                for column in formulas:
                    cells[column] = _result(row[column], computed[column])
            if sum(map(len, cells)) > LARGEST_ROW:
                raise Malformed(f"sheet {sheet.title}, row {at + 1}: {TOO_LARGE}")
            yield cells


def _result(formula: Any, computed: Any) -> str:
    if computed.value is None and computed.data_type == "n":
        return _Unusable(
            f"is a formula that was never computed, or a text that starts with =: {formula.value!r:.40}. "
            "Save the workbook in Excel to compute it, or save the rows as CSV to keep the text."
        )
    return _text(computed)


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return "" if value == "#N/A" else _Unusable(f"holds the error {value}. Fix the cell.")
    if isinstance(value, str):  # Excel writes a carriage return as _x000D_
        return unescape(value).replace("\r\n", "\n")
    if type(value) in (int, float) and "%" in cell.number_format:
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
