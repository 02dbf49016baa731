"""A raw row's columns: which of them holds the prompt, the reply and so on, and their values."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from alignlib.core.batch import Record
from alignlib.data import messages
from alignlib.data.cells import looks_nested
from alignlib.data.files import Malformed
from alignlib.data.settings import Columns

# For each role that a column can play, the names that it usually has. The first that a row has is taken.
USUAL_NAMES = {
    "prompt": ("prompt", "instruction", "question", "input"),
    "context": ("context", "input"),
    "system": ("system", "system_prompt"),
    "completion": ("completion", "response", "output", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label",),
    "margin": ("margin",),
    "text": ("text",),
    "images": ("images", "image"),
}


def header_names(columns: Columns) -> set[str]:
    """The lower-case column names by which a table's header is told from a title above it."""
    mapped = {name.lower() for name in asdict(columns).values() if name}
    return mapped | {name for role in ("prompt", "messages", "chosen", "text") for name in USUAL_NAMES[role]}


class RawRow:
    """One row of a file, with its columns found by role. `Item` builds on it.

    A *role* is what a column is used for, such as "prompt" or "chosen", and `names` maps each role that the row has to
    its column.
    """

    def __init__(self, row: Any, columns: Columns) -> None:
        if isinstance(row, Malformed):
            raise row
        if not isinstance(row, Mapping):
            raise Malformed(f'a row must be an object such as {{"prompt": "..."}}, not {row!r:.60}.')
        self.row, self.mapped = row, columns
        self._values = _unwrapped(_by_name(row))
        self.names = self._find_names()
        for role, name in vars(columns).items():
            if name:
                self.value(role)  # raises if a named column is missing, even one that is never read

    def _find_names(self) -> dict[str, str]:
        """The column of each role that the row has: the one that the user named, or else one with a usual name."""
        mapped, present = self.mapped, self._values
        # In a table that joins several schemas, a row has nulls in the columns of the others.
        filled = {name for name, value in present.items() if value is not None}
        names = {}
        for role, usual in USUAL_NAMES.items():
            if not filled.isdisjoint(usual):
                names[role] = next(name for name in usual if name in filled)
            elif role in ("prompt", "completion", "rejected") and not present.keys().isdisjoint(usual):
                names[role] = next(name for name in usual if name in present)  # a null here is an empty text
        if "instruction" in filled and names.get("completion") in ("response", "output"):
            names["prompt"] = "instruction"  # a `prompt` beside it is the same text, already templated
        prompt = (mapped.prompt or names.get("prompt", "")).lower()
        self._unread_context = None
        if names.get("context") == prompt or prompt not in ("instruction", "question", "input"):
            context = names.pop("context", None)
            self._unread_context = context if prompt == "prompt" and not (mapped.prompt or mapped.context) else None
        # A column that the user has named wins over any other schema that the row also fits.
        hidden: set[str] = set()
        if mapped.prompt:
            hidden |= {"messages"}
        if mapped.completion:
            hidden |= {"messages", "chosen", "rejected"}
        if mapped.messages and isinstance(chosen := present.get("chosen"), list) and len(chosen) > 1:
            hidden |= {"chosen", "rejected"}  # they are whole chats, not replies to the named one
        if mapped.text:
            hidden |= {"prompt", "messages", "chosen", "rejected"}
        if mapped.images is False:
            hidden |= {"images"}
        if "messages" in names and "tools" not in names and "functions" in filled:  # OpenAI's older name
            names["tools"] = "functions"
        names = {role: name for role, name in names.items() if role not in hidden}
        return names | {role: name for role, name in vars(mapped).items() if name}

    def missing(self, what: str, role: str) -> Malformed:
        """The error for a row that has no column for `role`. `what` names its content, such as "replies"."""
        return Malformed(
            f"there is no column of {what}, such as {USUAL_NAMES[role][0]}, only {', '.join(map(str, self.row))}. "
            f"Fix the row, or name the column with data.columns.{role}."
        )

    def value(self, role: str) -> Any:
        """The raw value of a role, or None if the row has no such column. Dots in a name lead into nested values."""
        if (name := self.names.get(role)) is None:
            return None
        if name.lower() in self._values:
            return self._values[name.lower()]
        try:
            return nested_value(self.row, name)
        except NoSuchColumn as error:
            raise Malformed(f"{error}. Fix the row, or data.columns.{role}.") from None

    def text(self, role: str) -> str:
        """The value of a role as text.

        A list of texts is joined with spaces. As a completion it is several right answers, and gives the first.
        """
        value = self.value(role)
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return "".join(value[:1]) if role == "completion" else " ".join(value)
        if role == "completion" and type(value) in (int, float):
            return str(value)
        if not isinstance(value, str | None):
            raise Malformed(
                f"{self.names[role]} must be text, not {value!r:.60}. Fix the row, or set data.columns.{role}."
            )
        return value or ""


class NoSuchColumn(Malformed):
    """A row lacks a column. The message says which it has, and the caller adds the fix."""


def nested_value(row: Mapping[str, Any], name: str) -> Any:
    """A row's value in a column, whatever the name's case. Dots in the name lead into objects and lists."""
    if name in row:
        return row[name]
    if name.lower() in (values := _by_name(row)):
        return values[name.lower()]
    value: Any = row
    for step in name.lower().split("."):
        if isinstance(value, str) and (looks_nested(value) or value.startswith("[")):  # as a table's cell holds it
            value = messages.nested(value, name)
        inner = {str(at): each for at, each in enumerate(value)} if isinstance(value, list) else value
        if not isinstance(inner, Mapping) or step not in (inner := _by_name(inner)):
            found = f"only {', '.join(inner)}" if isinstance(inner, Mapping) and inner else f"only {inner!r:.40}"
            raise NoSuchColumn(f"there is no column {name}, {found}")
        value = inner[step]
    return value


def cell(record: Record, name: str) -> Any:
    """A record's value in a column, or None. Names are read as in `data.columns`, so dots lead into nested values."""
    try:
        return nested_value(record.columns, name)
    except Malformed:
        return None


def _by_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A row's values by lower-case column name, without surrounding spaces."""
    return {str(name).strip().lower(): value for name, value in row.items()}


def _unwrapped(values: dict[str, Any]) -> dict[str, Any]:
    """A row's values, with those that OpenAI's preference files keep under `input` moved to the top."""
    if "preferred_output" not in values or not values.get("input"):
        return values
    inner = messages.nested(values["input"], "input")
    if not isinstance(inner, Mapping):
        raise Malformed(f"input must be an object with messages, not {inner!r:.60}. Fix the row.")
    return {name: value for name, value in values.items() if name != "input"} | _by_name(inner)
