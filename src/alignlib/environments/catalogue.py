"""A run's environments, loaded from its settings, and which of them a row gets."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from alignlib.core.batch import Record
from alignlib.core.errors import Problem, UserError, suggest
from alignlib.core.targets import fingerprint_of_target, load_target
from alignlib.data.columns import cell
from alignlib.environments.mcp import McpSource
from alignlib.environments.openenv import OpenEnvSource
from alignlib.environments.python import ClassSource, function_tool
from alignlib.environments.session import Schema, Source, Tool
from alignlib.environments.settings import EnvironmentSettings, SourceSettings
from alignlib.environments.toolbox import check_distinct

SOURCES = {"tools": Source, "mcp": McpSource, "openenv": OpenEnvSource}
ONLY = ""  # the label of an environment that is for every row


@dataclass(frozen=True)
class Choice:
    """One environment, with the functions that the model may call beside its tools."""

    source: Source
    functions: list[Tool]

    def known_tools(self) -> list[Schema]:
        return [*(tool.schema for tool in self.functions), *self.source.known_tools()]


class Catalogue:
    """Making it imports the user's code, and checks all that needs no instance and no server."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        self.choices: dict[str, Choice] = {}  # by their lower-case labels
        common = _functions("environment", settings)
        if settings.name != "by-column":
            self._add(ONLY, "environment", settings, common)
        for label, (key, source) in zip(settings.choices, list(settings.sources())[1:], strict=False):
            self._add(label, key, source, common + _functions(key, source))
        for choice in self.choices.values():
            check_distinct(choice.known_tools())

    def for_row(self, record: Record) -> Choice:
        if ONLY in self.choices:
            return self.choices[ONLY]
        value = cell(record, self.settings.column)
        if (label := _normal(value)) not in self.choices:
            raise UserError(
                f"{record.origin}: {self.settings.column} is {value!r:.60}, which is none of the run's environments. "
                + suggest(label, self.choices)
            )
        return self.choices[label]

    def check_data(self, columns: Collection[str], records: Iterable[Record]) -> None:
        """Refuses data that lacks a column, or names an unknown environment. Only then are `records` read."""
        for choice in self.choices.values():
            choice.source.check_columns(columns)
        if ONLY in self.choices:
            return
        column = self.settings.column
        if column.lower().partition(".")[0] not in map(_normal, columns):
            message = f"environment.column: {column} is not a column of the data. {suggest(column, columns)}"
            raise Problem("environment.column", message)
        for record in records:
            self.for_row(record)

    def fingerprint(self) -> str:
        """A text that changes with the user's code, by which a resume notices."""
        found = []
        for key, source in self.settings.sources():
            targets = list(source.tools)
            if source.name == "custom" and source.target:
                targets.append(source.target)
            found += [fingerprint_of_target(target, key) for target in targets]
        return ascii(found)

    def _add(self, label: str, key: str, settings: SourceSettings, functions: list[Tool]) -> None:
        for name, source in self._sources(label, key, settings).items():
            if _normal(name) in self.choices:
                raise Problem(
                    key, f"{key}: two environments are called {_normal(name)}, letter case aside. Rename one."
                )
            self.choices[_normal(name)] = Choice(source, functions)

    def _sources(self, label: str, key: str, settings: SourceSettings) -> dict[str, Source]:
        """The environments that one group of keys describes, by label. As in TRL, a dict of classes gives several."""
        timeout = self.settings.timeout
        if settings.name != "custom":
            return {label: SOURCES[settings.name](key, settings, timeout)}
        found = load_target(str(settings.target), f"{key}.target", "class")
        if not isinstance(found, Mapping):
            return {label: ClassSource(key, settings, timeout, found)}
        if label != ONLY or not found:
            raise Problem(f"{key}.target", f"{key}.target must name a class.")
        return {name: ClassSource(key, settings, timeout, found[name], self.settings.column) for name in found}


def _functions(key: str, settings: SourceSettings) -> list[Tool]:
    return [function_tool(load_target(target, f"{key}.tools"), f"{key}.tools") for target in settings.tools]


def _normal(label: object) -> str:
    return str(label).strip().lower()
