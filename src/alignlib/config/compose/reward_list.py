"""`compose(reward=[f, g])`: a list of rewards from Python becomes the parts of a mix."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from alignlib.config.limits import Tally
from alignlib.core import in_memory
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree


def mix_parts(rewards: Sequence[Any]) -> dict[str, Tree]:
    """The keys of each part, by label. Labels depend on this list alone, so a resume finds the same ones."""
    if not rewards:
        raise UserError("reward is an empty list. Put a function in it, or leave it out.")
    Tally("reward").add(rewards, level=2)
    parts: dict[str, Tree] = {}
    for index, given in enumerate(rewards):
        part = _keys(given, f"reward[{index}]")
        stem = _label(part["target"] if part["name"] == "function" and "target" in part else part["name"])
        if callable(part.get("target")):
            part["target"] = in_memory.remember(part["target"])
        labels = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        parts[next(label for label in labels if label not in parts)] = part
    return parts


def _keys(given: Any, place: str) -> Tree:
    if isinstance(given, str):
        return {"name": given}
    if callable(given):
        return {"name": "function", "target": given}
    if isinstance(given, Mapping) and given.keys() & {"name", "target"}:
        keys = {"name": "function", **given}
        for key in keys:
            if callable(keys[key]) and (keys["name"], key) != ("function", "target"):
                raise UserError(f"{place}: its {key} cannot be a function. Give that as {{'target': f}}, with no name.")
        return keys
    raise UserError(
        f"{place} must be a function, a reward's name, or a dict of a part's keys with `name` or `target` among them, "
        f"as in {{'target': f, 'weight': 0.5}}. It is {given!r:.80}."
    )


def _label(source: Any) -> str:
    """A label from the name of a function or a reward, in the letters that an override's key may have."""
    while isinstance(source, functools.partial) and not hasattr(source, "__name__"):
        source = source.func
    name = getattr(source, "__name__", type(source).__name__) if callable(source) else str(source).rpartition(":")[2]
    plain = re.sub(r"[^\w-]", "", unicodedata.normalize("NFKD", str(name)), flags=re.ASCII)
    return re.sub("^[^A-Za-z]+", "", plain) or "function"
