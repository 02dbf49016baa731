"""`alignlib completion`: prints the script that turns on shell completion. This file also answers the shell."""

import argparse
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from alignlib.config.compose.request import Request, is_file
from alignlib.config.compose.spellings import GROUPS
from alignlib.config.keys import all_keys, choices
from alignlib.core.errors import UserError
from alignlib.core.registry import load_listed

PICKED_BY_NAME = (*GROUPS, "experiment")


def completion(arguments: list[str]) -> None:
    import argcomplete

    parser = argparse.ArgumentParser(prog="alignlib completion", description='Use: eval "$(alignlib completion bash)"')
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    print(argcomplete.shellcode(["alignlib"], shell=parser.parse_args(arguments).shell))


def answer_the_shell(commands: Collection[str]) -> None:
    """Gives the shell the completions of the word that is being typed, and ends the process."""
    import argcomplete

    def complete(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        earlier = parsed_args.words or []
        request = Request.parse(list(filter(is_file, earlier)))
        with suppress(UserError):
            load_listed(request.experiment().values.get("plugins"))  # their components have keys too
        key, equals, value = prefix.partition("=")
        if not equals:
            return [*(() if earlier else commands), *_key_names(prefix), *files(prefix)]
        values = choices(key, request) if key in PICKED_BY_NAME else _allowed_values(key) or files(value)
        return [f"{key}={each}" for each in values]

    files: Any = argcomplete.FilesCompleter()
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("words", nargs="*").completer = complete  # type: ignore[attr-defined]
    parser.add_argument("-m", "--multirun", action="store_true")
    argcomplete.autocomplete(parser, always_complete_options=False, append_space=False)


def _key_names(prefix: str) -> list[str]:
    """The groups, sections and keys. A section's keys are offered only once a dot has been typed."""
    known = [key.name for key in all_keys()]
    names = {*PICKED_BY_NAME, *(name for name in known if "." in prefix or "." not in name)}
    sections = {f"{name.partition('.')[0]}." for name in known if "." in name}
    return [*(f"{name}=" for name in names), *sections]


def _allowed_values(name: str) -> list[str]:
    """The values of a key that is a boolean or has a fixed list of them."""
    schemas = [each for key in all_keys() if key.name == name for each in key.schema.get("anyOf", [key.schema])]
    values = [str(value) for schema in schemas for value in schema.get("enum", ())]
    if any(schema.get("type") == "boolean" for schema in schemas):
        values += ["true", "false"]
    return values
