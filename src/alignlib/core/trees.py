"""Nested settings as plain values."""

import re
from collections.abc import Mapping
from typing import Any

Tree = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {f"{prefix}{key}": value}
    return flat


def merged(tree: Mapping[str, Any], other: Mapping[str, Any]) -> Tree:
    """`other` wins."""
    both = [key for key in other if isinstance(tree.get(key), Mapping) and isinstance(other[key], Mapping)]
    return {**tree, **other} | {key: merged(tree[key], other[key]) for key in both}


def escaped(value: Any) -> Any:
    """Text that looks like an interpolation must still be text when the config is read again."""
    if isinstance(value, Mapping):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
