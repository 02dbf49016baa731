"""Finding the header of a CSV file or a sheet, and naming the cells of the rows below it."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from alignlib.data.files import Malformed, Reading, RepeatedHeader, Rows, folded

HEADER_WITHIN = 20  # lines; a title may stand above the header
FENCE = "```"  # around a table that was copied from a chat or a README
COMMON_NAMES = frozenset({"id", "index", "source", "category"})  # they have no role, but are signs of a header

Cells = list[str]


def header_index(opening: Sequence[Cells], reading: Reading) -> int | None:
    """The index of the first of a table's opening rows that names a known column, if any does."""
    filled = [(at, names) for at, names in enumerate(map(_names, opening)) if names]
    for (at, names), (_, below) in itertools.pairwise([*filled, (0, [])]):
        is_title = len(names) == 1 and _is_surely_header(below, reading)  # such as "Text"
        if reading.anchors.intersection(names) and not is_title:
            return at
    return None


def checked_header(opening: Sequence[Cells], reading: Reading, unit: str) -> int:
    """`header_index`, or a refusal if there is no header or it may be a row of data. `unit` is "line" or "row"."""
    fix = "Set data.columns.prompt to the column that holds the prompts"
    if (at := header_index(opening, reading)) is None:
        raise Malformed(
            f"{unit}s 1 to {len(opening)}: no header names a column such as prompt or text. The columns seem to be "
            f"{_listed(max(opening, key=lambda cells: len(_names(cells))))}. {fix}, or add a header if there is none."
        )
    if (rival := _rival(opening, at, reading)) is not None:
        raise Malformed(
            f"{unit} {rival + 1}: the columns seem to be {_listed(opening[rival])}, and none has a name such as prompt "
            f"or text. {fix}. If {unit} {at + 1} is the header, remove what stands above it."
        )
    return at


def _rival(opening: Sequence[Cells], at: int, reading: Reading) -> int | None:
    """An earlier row that may be the real header, in which case row `at` is data that holds a word such as "text"."""
    names = _names(opening[at])
    is_set_apart = at > 0 and not _names(opening[at - 1]) and all(map(_names, opening[at + 1 : at + 2]))
    if _is_surely_header(names, reading) or reading.named.intersection(names) or is_set_apart:
        return None
    for above, cells in enumerate(opening[:at]):
        if len(names) == 1:  # every title is as wide as this table, but a column's name is one word
            word = " ".join(cells).strip()
            could_be = bool(re.fullmatch(r"[\w.-]+", word)) and (at - above > 1 or word.islower())
        else:
            is_sentence = _is_spaced(cells) and not _is_spaced(opening[at])
            could_be = len(_names(cells)) >= len(names) and not is_sentence
        if could_be:
            return above
    return None


def named_rows(header: Cells, records: Iterable[tuple[str, Cells]], titles: Sequence[Cells], fix: str) -> Rows:
    """Turns the records below a header into rows. `fix` is what to do about one that has too many cells.

    Where exports were joined end to end, the `titles` and the header come again, perhaps with other columns.
    """
    header = [name.strip() for name in header]
    names, title_names = set(_names(header)), list(filter(None, map(_names, titles)))
    closing = [FENCE] if any(title[0].startswith(FENCE) for title in title_names) else []
    landmarks = names.union(closing, *title_names)
    short = max(map(len, landmarks)) + 40  # a row with a longer cell is no header, which is quick to see
    held: list[tuple[str, Any]] = []  # rows that are titles if a header follows them
    for place, cells in records:
        if not any(map(str.strip, cells)):
            continue
        if max(map(len, cells)) <= short and not landmarks.isdisjoint(map(folded, cells)):
            if _repeats(own := _names(cells), names):
                header, held = [name.lstrip("\ufeff").strip() for name in cells], []
                yield place, RepeatedHeader()
                continue
            if own == closing:
                continue
            if own in title_names and len(held) < HEADER_WITHIN:
                held.append((place, _row(header, cells, fix)))
                continue
        if held:
            yield from held
            held = []
        yield place, _row(header, cells, fix)
    yield from held


def _row(header: Cells, cells: Cells, fix: str) -> dict[str, str] | Malformed:
    if len(cells) != len(header):
        if any(map(str.strip, cells[len(header) :])):
            return Malformed(f"{len(cells)} cells under {len(header)} column names. {fix}")
        cells = cells + [""] * (len(header) - len(cells))
    row = dict(zip(header, cells, strict=False))
    row.pop("", None)  # a column with no name, such as pandas' index
    return row


def check_distinct(header: Cells, place: str) -> None:
    """Refuses a header that names two columns alike."""
    seen = set()
    for name in filter(None, map(str.strip, header)):
        if name in seen:
            raise Malformed(f"{place}: two columns are called {name}. Rename one.")
        seen.add(name)


def _repeats(own: list[str], names: set[str]) -> bool:
    """Whether a row's cells are the header's `names` again, in any order and perhaps with more or fewer."""
    if len(own) != len(distinct := set(own)):
        return False
    return distinct == names or (min(len(own), len(names)) > 1 and (distinct < names or distinct > names))


def _is_surely_header(names: list[str], reading: Reading) -> bool:
    return len((reading.known | COMMON_NAMES).intersection(names)) > 1 and not reading.anchors.isdisjoint(names)


def _is_spaced(cells: Cells) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def _names(cells: Cells) -> list[str]:
    return list(filter(None, map(folded, cells)))


def _listed(cells: Cells) -> str:
    return ", ".join([repr(cell.strip()[:40]) for cell in cells if cell.strip()][:30])
