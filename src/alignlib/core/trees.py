"""Helpers for config trees: settings as nested dicts of plain values."""

import re
from collections.abc import Mapping
from typing import Any

Tree = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree's values by dotted key. An empty dict stays a value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merged(tree: Mapping[str, Any], other: Mapping[str, Any]) -> Tree:
    """A recursive merge of two trees. Where both have a value, that of `other` wins."""
    both = [key for key in other if isinstance(tree.get(key), Mapping) and isinstance(other[key], Mapping)]
    return {**tree, **other} | {key: merged(tree[key], other[key]) for key in both}


def escaped(value: Any) -> Any:
    """A value with each `${` in its texts escaped, so that OmegaConf does not read it as an interpolation."""
    if isinstance(value, Mapping):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [escaped(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
