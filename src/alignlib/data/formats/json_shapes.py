"""Telling a row from a table in parsed JSON: pandas' orients, lists of columns, and rows under a key."""

from collections.abc import Iterable, Iterator
from typing import Any

from alignlib.data.files import Malformed, Reading, folded

Table = Iterator[Any]


def has_anchor(value: Any, reading: Reading) -> bool:
    """Whether a value is an object with a column such as `prompt`."""
    return isinstance(value, dict) and not reading.anchors.isdisjoint(map(folded, value))


def is_message(value: Any, reading: Reading) -> bool:
    """Whether a value is one turn of a chat, and not a row that happens to have a column called `role`."""
    if not isinstance(value, dict) or has_anchor(value, reading):
        return False
    keys = set(map(folded, value))
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def listed_row(row: list[Any], reading: Reading) -> Any:
    """The row that a list stands for, which must be a chat."""
    if _is_chat(row, reading):
        return {"messages": row}
    return Malformed(
        f'a row must be an object such as {{"prompt": "..."}} or a list of messages, not {row!r:.60}. '
        'A list of values has no column names; pandas writes them with orient="records".'
    )


def tables_in(whole: dict[str, Any], reading: Reading, may_be_line: bool) -> dict[str | None, Table]:
    """The tables in the object that fills a file, by their keys. The key is None if the object is itself the table.

    An object that is a single row has none. With `may_be_line`, the file's suffix says that each line is a row.
    """
    if reading.known.isdisjoint(map(folded, whole)):
        if not _is_index(whole, reading):
            found = {key: _inner_table(value, reading) for key, value in whole.items()}
            if any(found.values()):
                return {key: table for key, table in found.items() if table}
    elif _is_one_row(whole, reading, may_be_line):
        return {}
    table = _table(whole, reading)
    return {} if table is None else {None: table}


def _is_one_row(whole: dict[str, Any], reading: Reading, may_be_line: bool) -> bool:
    """Whether an object with known columns is one row. It is refused if it may as well be lists of columns."""
    anchors = {name: value for name, value in whole.items() if folded(name) in reading.anchors}
    if anchors and all(_is_chat(value, reading) or is_message(value, reading) for value in anchors.values()):
        return True
    lists = [name for name, value in anchors.items() if isinstance(value, list) and not _is_chat(value, reading)]
    if not lists:
        return False
    are_columns, size = _are_columns(whole), len(whole[lists[0]])
    # The suffix says what the object should be. Where its shape says otherwise, neither can be trusted.
    if size > 1 and are_columns == may_be_line:
        raise Malformed(
            f"line 1: its one object may be one row, or {size} rows with a list for each column, as {lists[0]} is a "
            "list. Save columns as a .json file with equally long lists and no other keys, or write a row per line."
        )
    return may_be_line


def _inner_table(value: Any, reading: Reading) -> Table | None:
    """The table under one key of an object, if that holds one."""
    if isinstance(value, dict):
        first = next(_table(value, reading) or iter(()), None)
        return _table(value, reading) if has_anchor(first, reading) else None
    if not isinstance(value, list) or not value or _is_chat(value, reading):
        return None
    return _rows(value, reading) if isinstance(value[0], dict) or _is_chat(value[0], reading) else None


def _table(value: dict[str, Any], reading: Reading) -> Table | None:
    """The rows of an object that is a table in one of pandas' orients, or that has a list for each column."""
    if _is_split(value):
        return (_zipped(value["columns"], cells) for cells in value["data"])
    if _is_index(value, reading):
        return _rows(value.values(), reading)
    if _are_columns(value) and not all(_is_chat(column, reading) for column in value.values()):
        return (dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True))
    if _is_by_label(value, reading):
        return ({name: column[label] for name, column in value.items()} for label in next(iter(value.values())))
    return None


def _is_split(value: dict[str, Any]) -> bool:
    """pandas' `split`: {"columns": [...], "data": [[...], ...]}."""
    return value.keys() - {"index"} == {"columns", "data"} and all(isinstance(each, list) for each in value.values())


def _is_index(value: dict[str, Any], reading: Reading) -> bool:
    """pandas' `index`: {"0": {"prompt": ...}, ...}."""
    if not _all_of(dict, value) or not reading.known.isdisjoint(map(folded, value)):
        return False
    if all(map(str.isdigit, value)):
        return True
    first = next(iter(value.values()))
    is_table = _is_by_label(first, reading) or (_are_columns(first) and not _holds_chat(first, reading))
    return has_anchor(first, reading) and not is_table


def _is_by_label(value: dict[str, Any], reading: Reading) -> bool:
    """pandas' `columns`, its default: {"prompt": {"0": ...}, ...}."""
    if not _all_of(dict, value):
        return False
    first = next(iter(value.values()))
    is_nested_row = has_anchor(first, reading) or is_message(first, reading)
    return not is_nested_row and all(column.keys() == first.keys() for column in value.values())


def _are_columns(value: dict[str, Any]) -> bool:
    return _all_of(list, value) and len(set(map(len, value.values()))) == 1


def _all_of(kind: type, value: dict[str, Any]) -> bool:
    return bool(value) and all(isinstance(each, kind) for each in value.values())


def _is_chat(value: Any, reading: Reading) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0], reading)


def _holds_chat(value: dict[str, Any], reading: Reading) -> bool:
    return any(_is_chat(each, reading) for each in value.values())


def _rows(rows: Iterable[Any], reading: Reading) -> Table:
    return (listed_row(row, reading) if isinstance(row, list) else row for row in rows)


def _zipped(names: list[Any], cells: Any) -> Any:
    if not isinstance(cells, list) or len(cells) != len(names):
        return Malformed(f"a row must list a value for each of the {len(names)} columns, not {cells!r:.60}.")
    return dict(zip(map(str, names), cells, strict=True))
