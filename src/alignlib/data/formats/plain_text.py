"""The reader of `.txt` files."""

import csv
import itertools
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

from alignlib.data.cells import looks_nested
from alignlib.data.files import Malformed, Passage, Reading, Rows, bounded_lines, folded, open_text
from alignlib.data.formats.delimited import SEPARATORS
from alignlib.data.formats.headers import HEADER_WITHIN

PASSAGE = 4096  # the characters of a document that are read at a time


def rows(path: Path, reading: Reading) -> Rows:
    """Reads one document, or each line that is not blank as a row with one column, `text`."""
    with open_text(path) as file:
        yield from _passages(file) if reading.as_document else _lines(file, reading)


def _lines(file: IO[str], reading: Reading) -> Rows:
    filled = ((number, line) for number, line in enumerate(bounded_lines(file), 1) if line.strip())
    opening = list(itertools.islice(filled, HEADER_WITHIN))
    for at, (number, line) in enumerate(opening):
        if suffix := _other_format(line, at == 0, reading):
            raise Malformed(
                f"line {number}: {line.strip()[:60]!r} names columns, but each line of a .txt file is one prompt. "
                f"Rename the file to {suffix}."
            )
    for number, line in itertools.chain(opening, filled):
        yield f"line {number}", {"text": line.removesuffix("\n")}


def _other_format(line: str, is_first: bool, reading: Reading) -> str | None:
    """The suffix of the format that a line opens, if it is not plain text. Excel saves tables with tabs as `.txt`."""
    if is_first and looks_nested(line) and reading.anchors & set(map(folded, re.findall(r'"([^"]*)"\s*:', line))):
        return ".jsonl"
    for separator in SEPARATORS if is_first else "\t":
        with suppress(csv.Error):  # a cell that is too long for a header
            names = set(map(folded, next(csv.reader([line], delimiter=separator))))
            if names & reading.anchors and len(names if separator == "\t" else names & reading.known) > 1:
                return ".tsv" if separator == "\t" else ".csv"
    return None


def _passages(file: IO[str]) -> Rows:
    """Reads a document in pieces. Each ends before a space between two words, where tokenizers split anyway."""
    text, line = file.read(PASSAGE), 1
    opens = True
    while text:
        following = file.read(PASSAGE)
        words = re.match(r".*\w(?= \w)", text, re.DOTALL) if following else None
        cut = words.end() if words else len(text)
        yield f"line {line}", Passage(text[:cut], opens, closes=not following)
        text, line, opens = text[cut:] + following, line + text.count("\n", 0, cut), False
