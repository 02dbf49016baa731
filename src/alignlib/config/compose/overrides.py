"""The `KEY=VALUE` words of a command, in Hydra's grammar."""

import functools
import itertools
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from alignlib.config import limits
from alignlib.config.compose.spellings import GROUPS
from alignlib.core.errors import UserError, first_line

_PARSER = OverridesParser.create()


@functools.lru_cache(maxsize=2 * limits.MOST_JOBS)  # a sweep's jobs share their words
def parse_override(word: str) -> Override:
    """Parses one `KEY=VALUE` word, or raises a `UserError`. Callers must not change the result."""
    place = f"{word.partition('=')[0][:60]}=..."
    _check_limits(word, place)
    try:
        return _PARSER.parse_overrides([word])[0]
    except RecursionError:
        raise limits.too_deep(place) from None
    except HydraException as error:
        key, equals, value = word.partition("=")
        is_setting = equals and re.fullmatch(r"[+~]*[\w.@/-]+", key) and not key.startswith(("/", "."))
        if is_setting and not set(value) & set("'\",[]{}"):
            # A path with brackets or accents needs quotes in Hydra's grammar, but can mean only one thing.
            return parse_override(f"{key}='{value}'")
        hint = f" {_how_to_quote(key, value)}" if is_setting else ""
        raise UserError(f"{word} is neither KEY=VALUE nor an experiment file ({first_line(error)}).{hint}") from error


def _check_limits(word: str, place: str) -> None:
    """Measures the text, since Hydra's parser is slow, and recurses at each bracket."""
    limits.Tally(place).add(word)
    key, _, value = word.partition("=")
    unquoted = re.sub(r"""\\.|'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\"""", "", value)
    if unquoted.count(",") >= limits.MOST_VALUES:
        raise limits.too_many_values(place)
    if re.search(rf"(?<![^,([{{:])[-+]?\d[\d_]{{{limits.MOST_DIGITS}}}", unquoted):
        raise limits.too_many_digits(place)
    steps = (1 if sign in "([{" else -1 for sign in re.findall(r"[][(){}]", unquoted))
    if max(itertools.accumulate(steps, initial=1 + key.count(".") + key.count("["))) > limits.MOST_LEVELS:
        raise limits.too_deep(place)


def _how_to_quote(key: str, value: str) -> str:
    """Says how to write a value that holds signs of Hydra's grammar, with the quotes that the shell removes."""
    if listed := re.fullmatch(r"\[([^][{}'\"]*)\]", value):
        quoted = "[" + ",".join(f"'{each.strip()}'" for each in listed[1].split(",")) + "]"
    elif value.startswith(("[", "{")) or set(value) & set("'\"$`"):
        quoted = "...'a=b'..."
    else:
        quoted = f"'{value}'"
    return f'Text with = or a comma in it needs quotes inside the shell\'s own, as in "{key}={quoted}".'


def forced(override: Override) -> str:
    """The override as `++KEY=VALUE`, which Hydra accepts whether or not the key exists yet."""
    assert override.input_line
    return override.input_line if override.is_delete() else f"++{override.input_line.lstrip('+')}"


def is_for_hydra(override: Override) -> bool:
    """Whether it sets one of Hydra's own keys, or picks its sweeper or launcher."""
    return override.key_or_group.startswith(("hydra.", "hydra/"))


def is_for_sweep(override: Override) -> bool:
    """Whether it describes a sweep as a whole, and so is not part of any run's config."""
    return is_for_hydra(override) or override.key_or_group.startswith("sweep.")


def picks_preset(override: Override) -> bool:
    """Whether it has the form `GROUP=NAME`, as `model=gpt2` has."""
    return override.key_or_group in GROUPS and not override.is_delete() and not isinstance(override.value(), dict)


def text_of(override: Override) -> str:
    """The override's value as text, without quotes."""
    return override.get_value_element_as_str().strip("'\"")
