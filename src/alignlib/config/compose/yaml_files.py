"""Reading the YAML of experiment files and presets, as OmegaConf would, but within the limits."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from alignlib.config import limits
from alignlib.config.compose.spellings import check_spellings
from alignlib.config.limits import PastLimit, Tally
from alignlib.core.errors import UserError, first_line
from alignlib.core.trees import Tree

_Loader = get_yaml_loader()  # it reads 1e-5 as a number, and a date as text


class _FastLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """libyaml's parser, since PyYAML's own needs seconds to find that a large file is too large."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


class YamlFiles:
    """Reads one file and those that it builds on, which count towards the limits together. `reading` makes one."""

    def __init__(self, first: Path) -> None:
        self.first = first
        self.loaded: dict[Path, Tree] = {}
        self._tally, self._reads, self._bytes = Tally(first), 0, 0

    def read(self, path: Path, within: Sequence[Path] = ()) -> Tree:
        """A file's keys and values. `within` holds the resolved paths of the files that led to it."""
        resolved = resolve(path)
        if resolved in within:
            raise UserError(f"{path} includes itself through `extends` or its defaults list.")
        self._reads += 1
        if len(within) >= limits.LONGEST_CHAIN:
            excess = "too long a chain of files that each build on the next"
            raise PastLimit(self.first, excess, limits.LONGEST_CHAIN, "Merge some of them.")
        if self._reads > limits.MOST_FILES:
            excess = "too many files to build on, counting each time that one is named"
            raise PastLimit(self.first, excess, limits.MOST_FILES, "Name each of them once.")
        if path not in self.loaded:
            with _explained(path):
                self.loaded[path] = _parse(self._text(path), path)
        self._tally.add(self.loaded[path])
        return _unshared(self.loaded[path])

    def _text(self, path: Path) -> str:
        with path.open("rb") as file:
            content = file.read(limits.MOST_BYTES + 1)
        self._bytes += len(content)
        if self._bytes > limits.MOST_BYTES:
            place = path if len(content) > limits.MOST_BYTES else f"{self.first}, with the files that it builds on"
            raise PastLimit(place, "too many bytes", limits.MOST_BYTES, "Keep data in files of its own.")
        return content.decode("utf-8-sig")


@contextmanager
def reading(first: Path) -> Iterator[YamlFiles]:
    """Yields a reader. OmegaConf checks the values after the block, as that is too slow to come before the limits."""
    files = YamlFiles(first)
    yield files
    for path, values in files.loaded.items():
        with _explained(path):
            OmegaConf.create(values)


def load_yaml(path: Path) -> Tree:
    """The keys and values of a YAML file. Raises a `UserError` that names the file if it holds anything else."""
    with reading(path) as files:
        return files.read(path)


def resolve(path: Path) -> Path:
    """The path by which a file is recognised, whatever links lead to it."""
    try:
        return path.resolve()
    except (OSError, RuntimeError, ValueError) as error:  # links in a circle, or a name that no file can have
        raise UserError(f"The experiment file {path} cannot be read: {first_line(error)}.") from error


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"The experiment file {path} cannot be read: {error.strerror or error}.") from error
    except RecursionError:
        raise limits.too_deep(path) from None
    # PyYAML raises the last three for a value that does not suit its tag, as in `!!int x`.
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, LookupError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{place}: not valid YAML ({getattr(error, 'problem', None) or first_line(error)}).") from error


def _parse(text: str, path: Path) -> Tree:
    try:
        root = _nodes(text, path, _FastLoader)
    except yaml.YAMLError:  # PyYAML accepts a little more than libyaml, and explains itself better
        root = _nodes(text, path, _Loader)
    if isinstance(root, yaml.SequenceNode):
        raise UserError(f"{path} must hold keys and values, such as `model: gpt2`, not a list.")
    if isinstance(root, yaml.MappingNode):
        check_spellings(root, path)
    values = root and _Loader("").construct_document(root)
    if not values:
        raise UserError(f"The experiment file {path} is empty. Put settings in it, or leave it out.")
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values, such as `model: gpt2`.")
    Tally(path).add(values)
    return values


def _nodes(text: str, path: Path, loader: Any) -> yaml.Node | None:
    _check_events(yaml.parse(text, loader), path)
    return yaml.compose(text, loader)


def _check_events(events: Iterator[Any], path: Path) -> None:
    """Refuses YAML that could not even be built, from a stream of its parts, in which nothing is expanded."""
    count = 0  # of keys and values so far, with the aliases expanded
    sizes: dict[str | None, int] = {}  # the count inside each anchor
    opened: list[tuple[str | None, int]] = []  # the anchor of each open list or section, and the count before it
    for event in events:
        place = f"{path}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                excess = f"*{event.anchor} is inside what it stands for, and so has endless levels of nesting"
                raise PastLimit(place, excess, limits.MOST_LEVELS, "Remove that alias.")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            is_long = len(event.value) > limits.MOST_DIGITS
            if is_long and not event.style and re.fullmatch(r"[-+]?\d[\da-fA-Fx_:.]*", event.value):
                raise limits.too_many_digits(place)
        if len(opened) > limits.MOST_LEVELS + 1:
            raise limits.too_deep(place)
        if count > 2 * limits.MOST_VALUES:  # a value has at most one key
            raise limits.too_many_values(place)


def _unshared(value: Any) -> Any:
    """A copy in which an alias's values are its own, so that changing them leaves the anchor's alone."""
    if isinstance(value, dict):
        return {key: _unshared(inner) for key, inner in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list | tuple) else value
