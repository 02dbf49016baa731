"""Dotted keys in a file: `optimizer.lr: 1e-5` is another spelling of `optimizer: {lr: 1e-5}`, so the two can clash."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from alignlib.config import limits
from alignlib.config.sections import COMPONENTS, ROLES
from alignlib.core.errors import Problem
from alignlib.core.trees import Tree

# The sections for which `SECTION=NAME` picks a preset.
GROUPS = (*COMPONENTS, *ROLES, "parallel", "data", "generator", "environment")
STAGE_RESULT = re.compile(r"stage:([\w-]+)(?:/(.+))?")  # a path to an earlier stage's result: stage:NAME[/FOLDER]

Key = tuple[str, ...]


class _Setting(NamedTuple):
    key: Key
    line: int
    value: yaml.Node
    is_at_top: bool  # of the file or of a stage, where a dotted key is expanded


def nested(values: Tree) -> Tree:
    """Expands the dotted keys at the top, so that they mean in a file what they do on the command line.

    Keys can overlap only through YAML's `<<`. Those come first, and so the file's own win.
    """
    tree: Tree = {}
    for key, value in values.items():
        first, *rest = _parts(key) if "." in str(key) else [key]
        for part in reversed(rest):
            value = {part: value}
        _put(tree, first, value)
    return tree


def _put(tree: Tree, key: Any, value: Any) -> None:
    if not isinstance(tree.get(key), dict) or not isinstance(value, dict | None):
        tree[key] = value
        return
    for name, inner in (value or {}).items():  # an empty `optimizer:` takes nothing away
        _put(tree[key], name, inner)


def check_spellings(root: yaml.MappingNode, path: Path) -> None:
    """Refuses a key that the file gives twice, and a dotted key below one that holds a list or a single value."""
    settings = list(_settings(root, (), path))
    first: dict[Key, _Setting] = {}
    for setting in settings:
        earlier = first.setdefault(setting.key, setting)
        if earlier is not setting and not _add_up(earlier.value, setting.value):
            name = ".".join(setting.key)
            raise Problem(name, f"{path}, {_lines(earlier, setting)}: duplicate key {name}. Keep one of the two.")
    for setting in settings:
        for length in range(1, len(setting.key) if setting.is_at_top else 0):
            if (above := first.get(setting.key[:length])) and not _may_have_keys(above):
                name, holder = ".".join(setting.key), ".".join(above.key)
                kind = "a list" if isinstance(above.value, yaml.SequenceNode) else "a single value"
                raise Problem(
                    name,
                    f"{path}, {_lines(above, setting)}: {name} is below {holder}, which is {kind} and has no keys. "
                    f"Give the whole of {holder} in one place.",
                )


def _settings(section: yaml.MappingNode, prefix: Key, path: Path) -> Iterator[_Setting]:
    """Each key at any depth, without those that `<<` brings in, which are there to be overridden."""
    is_at_top = not prefix or (len(prefix) == 2 and prefix[0] == "stages")
    for name, value in section.value:
        if not isinstance(name, yaml.ScalarNode) or name.tag.endswith(":merge"):
            continue
        key, line = (*prefix, *_parts(name.value)), name.start_mark.line + 1
        if len(key) > limits.MOST_LEVELS:
            raise limits.too_deep(f"{path}, line {line}")
        if is_at_top and key[-1] in ROLES and STAGE_RESULT.fullmatch(_text(value)):
            key = (*key, "path")
        yield _Setting(key, line, value, is_at_top)
        if isinstance(value, yaml.MappingNode):
            yield from _settings(value, key, path)


def _parts(key: Any) -> list[str]:
    """The names in a dotted key, in which `a.b[0]` is `a.b.0`."""
    return re.sub(r"\[(\w+)\]", r".\1", str(key)).split(".") if "." in str(key) else [str(key)]


def _text(value: yaml.Node) -> str:
    return value.value if value.tag.endswith(":str") and isinstance(value, yaml.ScalarNode) else ""


def _add_up(one: yaml.Node, other: yaml.Node) -> bool:
    """Whether two values of one key are parts of a section. One of them may be empty."""
    sections = [each for each in (one, other) if isinstance(each, yaml.MappingNode)]
    return len(sections) == 2 or (bool(sections) and any(each.tag.endswith(":null") for each in (one, other)))


def _may_have_keys(setting: _Setting) -> bool:
    picks_preset = setting.is_at_top and setting.key[-1] in GROUPS and bool(_text(setting.value))
    return picks_preset or isinstance(setting.value, yaml.MappingNode) or setting.value.tag.endswith(":null")


def _lines(*settings: _Setting) -> str:
    lines = sorted({setting.line for setting in settings})
    return f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} and {lines[1]}"
