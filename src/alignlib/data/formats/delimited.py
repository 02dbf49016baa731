"""The reader of CSV and TSV.

It uses `csv`, because Arrow and pandas guess types, which turns a prompt such as 2024-01-01 or 007 into something
else, and because they cannot say on which line a file went wrong.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from alignlib.data.files import LARGEST_ROW, Malformed, Reading, Rows, bounded_lines, open_text, suffix_of
from alignlib.data.formats.headers import (
    HEADER_WITHIN,
    Cells,
    check_distinct,
    checked_header,
    header_index,
    named_rows,
)

SEPARATORS = ",;\t|"
SAMPLE = 4_000_000  # the opening characters, from which a file's way of quoting is learnt
SPARK_NAME = re.compile(r"part-\d{5}-")


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    separator: str
    spaced: bool  # a space after a separator is not part of the cell
    # How a quote inside a quoted cell is written. Spark puts a backslash before it. With "none", no cell is quoted.
    quotes: Literal["doubled", "backslash", "none"] = "doubled"

    def records(self, lines: Iterable[str], first: int = 1) -> Iterator[tuple[int, Cells]]:
        """Yields each record's cells, after the number of the line where it starts."""
        reader = csv.reader(
            _with_doubled_quotes(lines) if self.quotes == "backslash" else lines,
            delimiter=self.separator,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_NONE if self.quotes == "none" else csv.QUOTE_MINIMAL,
            strict=True,
        )
        number = first
        try:
            for cells in reader:
                yield number, cells
                number = first + reader.line_num
        except csv.Error as error:
            fix = "Close each quoted cell, and double the quotes inside it."
            raise Malformed(f"line {number}: {error}. {fix}") from error


def rows(path: Path, reading: Reading) -> Rows:
    """Reads a table. Every cell stays text."""
    csv.field_size_limit(LARGEST_ROW)
    with open_text(path) as file:
        lines = bounded_lines(file)
        sample, is_whole = _sample(lines)
        if not any(map(str.strip, sample)):
            return
        separator = _separator(sample[:HEADER_WITHIN], reading, usual="\t" if suffix_of(path) == ".tsv" else ",")
        opening = _split_each(sample[:HEADER_WITHIN], separator)
        above = checked_header(opening, reading, "line")
        dialect = Dialect(separator, spaced=f"{separator} " in re.sub(r'"[^"]*"', "_", sample[above]))
        dialect = _with_quoting(dialect, sample[above:], is_whole, by_spark=bool(SPARK_NAME.match(path.name)))
        records = dialect.records(itertools.chain(sample[above:], lines), above + 1)
        _, header = next(records)
        check_distinct(header, f"line {above + 1}")
        if separator == "\t" and dialect.quotes == "doubled" and not _quotes_line_ends(sample[above:], dialect):
            records = _refusing_merged(records, len(header))
        placed = ((f"line {number}", cells) for number, cells in records)
        yield from named_rows(header, placed, opening[:above], f"Put text that holds {separator!r} in double quotes.")


def _sample(lines: Iterator[str]) -> tuple[list[str], bool]:
    """A file's opening lines, and whether they are all of it."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if size > SAMPLE and len(sample) >= HEADER_WITHIN:
            return sample, False
    return sample, True


def _split_each(lines: list[str], separator: str) -> list[Cells]:
    """The cells of each line on its own, so that a stray quote in a title cannot swallow the header."""
    return [next(csv.reader([line], delimiter=separator), []) for line in lines]


def _separator(lines: list[str], reading: Reading, usual: str) -> str:
    """The separator that Excel's `sep=` line names, or else the one under which a header comes first."""
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\s]*', lines[0], re.IGNORECASE):
        return declared[1]

    def merit(separator: str) -> tuple[bool, int, int]:
        opening = _split_each(lines, separator)
        if (at := header_index(opening, reading)) is None:
            return False, 0, sum(separator in line for line in lines)
        return True, -at, len(opening[at])

    return max(usual + SEPARATORS, key=merit)


def _with_quoting(dialect: Dialect, sample: list[str], is_whole: bool, by_spark: bool) -> Dialect:
    """The standard dialect, unless the sample shows that the file has another way of quoting."""
    text = "".join(sample)
    if '"' not in text:
        return dialect
    is_standard = _parses(dialect, sample, is_whole)
    if (by_spark or not is_standard) and _has_spark_quoting(text, dialect.separator, is_whole):
        return replace(dialect, quotes="backslash")
    # Many programs write TSV by joining texts with tabs.
    widths = {line.count("\t") for line in sample if line.strip()}
    if dialect.separator == "\t" and not is_standard and len(widths) == 1 and '"' not in sample[0]:
        return replace(dialect, quotes="none")
    return dialect


def _parses(dialect: Dialect, sample: list[str], is_whole: bool) -> bool:
    """Whether the sample's quotes are in order. One that is not the whole file may end inside a cell."""
    try:
        for _ in dialect.records(sample):
            pass
    except Malformed as error:
        return not is_whole and "unexpected end of data" in str(error)
    return True


def _has_spark_quoting(text: str, separator: str, is_whole: bool) -> bool:
    """Whether every quote encloses a cell, in which each quote and each backslash has a backslash before it."""
    inside = rf'(?<![^{re.escape(separator)}\n])"(?:[^"\\]++|\\["\\])*+'
    unclosed = "" if is_whole else f"(?:{inside})?"
    return bool(re.fullmatch(rf'(?:[^"]++|{inside}"(?![^{re.escape(separator)}\n]))*+{unclosed}', text))


def _with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Rewrites Spark's quoting as the standard one. The `escapechar` of `csv` would act outside quotes too."""
    is_inside = False
    for line in lines:
        pieces = []
        for piece in re.split(r'(\\["\\]|")', line):
            if piece == '"':
                is_inside = not is_inside
            pieces.append({'\\"': '""', "\\\\": "\\"}.get(piece, piece) if is_inside else piece)
        yield "".join(pieces)


def _quotes_line_ends(sample: list[str], dialect: Dialect) -> bool:
    """Whether a TSV file has a cell of several lines that cannot be rows, which shows that its writer quotes."""
    with suppress(Malformed):
        records = (cells for _, cells in dialect.records(sample))
        width = len(next(records))
        return any("\n" in "".join(cells) and not _may_be_merged(cells, width) for cells in records)
    return False


def _may_be_merged(cells: Cells, width: int) -> bool:
    """Whether a record's quotes may be ordinary text, as most of its lines would then be full rows."""
    if "\t" not in "".join(cells):
        return False
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return 2 * sum(line.count("\t") == width - 1 and not line.startswith("\t") for line in lines) > len(lines)


def _refusing_merged(records: Iterator[tuple[int, Cells]], width: int) -> Iterator[tuple[int, Cells]]:
    for number, cells in records:
        if _may_be_merged(cells, width):
            merged = next(cell for cell in cells if "\t" in cell)
            raise Malformed(
                f"line {number}: the quote before {merged[:40]!r} may open one cell that runs to the next quote, or be "
                "part of the text. Save the rows as CSV or JSON Lines, where quotes are not ambiguous."
            )
        yield number, cells
