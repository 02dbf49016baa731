"""Shell completion, through argcomplete."""

import argparse
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from alignlib.cli.keys import all_keys, choices
from alignlib.config.compose.experiment import GROUPS
from alignlib.config.compose.request import Request, is_file
from alignlib.core.errors import UserError
from alignlib.core.registry import load_listed


def completion(arguments: list[str]) -> None:
    import argcomplete

    parser = argparse.ArgumentParser(prog="alignlib completion", description='Use: eval "$(alignlib completion bash)"')
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    print(argcomplete.shellcode(["alignlib"], shell=parser.parse_args(arguments).shell))


def answer_the_shell(commands: Collection[str]) -> None:
    """Does not return."""
    import argcomplete

    def complete(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        earlier = parsed_args.words or []
        key, equals, value = prefix.partition("=")
        request = Request.parse(list(filter(is_file, earlier)))
        with suppress(UserError):
            load_listed(request.experiment().values.get("plugins"))
        if not equals:
            known = [each.name for each in all_keys()]
            names = {*GROUPS, "experiment", *(name for name in known if "." in prefix or "." not in name)}
            sections = {f"{name.partition('.')[0]}." for name in known if "." in name}
            return [*(() if earlier else commands), *(f"{name}=" for name in names), *sections, *files(prefix)]
        values = choices(key, request) if key in (*GROUPS, "experiment") else _listed(key) or files(value)
        return [f"{key}={each}" for each in values]

    files: Any = argcomplete.FilesCompleter()
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("words", nargs="*").completer = complete  # type: ignore[attr-defined]
    parser.add_argument("-m", "--multirun", action="store_true")
    argcomplete.autocomplete(parser, always_complete_options=False, append_space=False)


def _listed(name: str) -> list[str]:
    schemas = [each for key in all_keys() if key.name == name for each in key.schema.get("anyOf", [key.schema])]
    truths = ["true", "false"] * any(schema.get("type") == "boolean" for schema in schemas)
    return [*(str(value) for schema in schemas for value in schema.get("enum", ())), *truths]
