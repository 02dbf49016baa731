"""URLs in the settings. A query often holds a key, and nothing tells which do, so no query is ever saved."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from alignlib.core.hashing import hash_of
from alignlib.core.trees import Tree

NOT_SAVED = "?<not-saved>"  # in place of the query
_WITH_QUERY = re.compile(r"\s*([a-z][a-z0-9+.-]*://[^\s?]*)\?(.+?)\s*", re.IGNORECASE)
_IN_TEXT = re.compile(r"""(://(?:(?!://)[^\s?'"])*)\?(?!<not-saved>|\.\.\.)([^\s'"]+)""")


def query_of(value: Any) -> str:
    """All that follows the `?` of a value that is a URL, or an empty text."""
    found = _WITH_QUERY.fullmatch(value) if isinstance(value, str) else None
    return found[2] if found and not value.endswith(NOT_SAVED) else ""


def without_query(value: Any) -> Any:
    """A URL with `NOT_SAVED` in place of its query. Any other value is returned as it is."""
    return value.partition("?")[0] + NOT_SAVED if query_of(value) else value


def without_queries(tree: Tree) -> Tree:
    """The settings as they may be saved or shown."""
    return _mapped(tree, lambda _, value: without_query(value))


def with_queries(tree: Mapping[str, Any]) -> dict[str, str]:
    """The URLs that have a query, by dotted key."""
    return _found(tree, lambda value: bool(query_of(value)))


def lost_queries(tree: Mapping[str, Any]) -> dict[str, str]:
    """The URLs that were saved without their query, by dotted key."""
    return _found(tree, lambda value: isinstance(value, str) and value.endswith(NOT_SAVED))


def restored(tree: Tree, urls: Mapping[str, str]) -> Tree:
    """Undoes `without_queries`, given what `with_queries` found."""
    return _mapped(tree, urls.get)


def hidden_in(text: str, told_apart: bool = False) -> str:
    """A text, such as a message or a command, with `NOT_SAVED` in place of the query of each URL in it.

    With `told_apart`, six hexadecimal digits of the query's hash follow, which are too few to recover it from.
    """

    def hidden(url: re.Match[str]) -> str:
        return url[1] + NOT_SAVED + (f"{hash_of(url[2]) % 16**6:06x}" if told_apart else "")

    return _IN_TEXT.sub(hidden, text)


def ask_again(key: str, url: str) -> str:
    """The message for a URL that is needed, and was saved without its query."""
    return (
        f"{key} was saved without its query, which may hold a key. Give the whole URL again, by adding "
        f"\"{key}='{url.removesuffix(NOT_SAVED)}?...'\" to the command."
    )


def _found(tree: Mapping[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, str]:
    values: dict[str, Any] = {}
    _mapped(tree, values.setdefault)
    return {key: value for key, value in values.items() if is_wanted(value)}


def _mapped(value: Any, change: Callable[[str, Any], Any], prefix: str = "") -> Any:
    """A copy of a tree, with `change(dotted key, value)` in place of each value."""
    if isinstance(value, Mapping):
        return {key: _mapped(inner, change, f"{prefix}{key}.") for key, inner in value.items()}
    if isinstance(value, list):
        return [_mapped(inner, change, f"{prefix}{at}.") for at, inner in enumerate(value)]
    return change(prefix.removesuffix("."), value)
