"""The `environment` section: what the model takes turns with, and the limits of an episode."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from alignlib.core.bounds import Count, Positive, Texts
from alignlib.core.errors import Problem
from alignlib.core.targets import check_target

LEAST_CONTEXT = 4096  # of the default `max_context`, so that the descriptions of tools fit

_AsWords = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value or [])

# The keys that each kind reads, besides `tools`.
KEYS_OF_KIND = {
    "tools": (),
    "custom": ("target", "arguments"),
    "mcp": ("command", "url", "token_variable", "isolated"),
    "openenv": ("url", "token_variable", "columns"),
    "by-column": (),
}


@dataclass
class SourceSettings:
    """The keys that describe one environment. Each of `environment.choices` has them too."""

    name: Literal["tools", "custom", "mcp", "openenv", "by-column"] = "tools"
    tools: Texts = field(default_factory=list)  # functions as file.py:name, with any kind
    target: str | None = None  # custom: the class as file.py:name, or a dict of classes by the values of `column`
    arguments: dict[str, Any] = field(default_factory=dict)  # custom: what the class is called with
    command: Annotated[list[str], _AsWords] = field(default_factory=list)  # mcp: starts a server that uses stdio
    url: str | None = None  # mcp and openenv: a server that is running
    token_variable: str | None = None  # the environment variable that holds its bearer token
    isolated: bool = False  # mcp: each episode has a connection of its own, and with `command` a server
    columns: Texts = field(default_factory=list)  # openenv: sent to `reset`; no other is

    def check_source(self, key: str) -> None:
        for target in self.tools:
            check_target(target, f"{key}.tools")
        if self.name == "tools" and not self.tools:
            raise Problem(
                f"{key}.tools",
                f"{key}.tools needs a value, such as [tools.py:search]. For a class or a server, choose {key}.name "
                "from custom, mcp and openenv.",
            )
        if self.name == "custom":
            if not self.target:
                raise Problem(f"{key}.target", f"{key}.target needs a value, such as game.py:Guess.")
            check_target(self.target, f"{key}.target")
        if self.name == "mcp" and bool(self.command) == bool(self.url):
            raise Problem(f"{key}.command", f"An MCP server needs either {key}.command or {key}.url. Set one of them.")
        if self.name == "openenv" and not self.url:
            raise Problem(f"{key}.url", f"{key}.url needs a value, such as http://127.0.0.1:8000.")


@dataclass
class EnvironmentSettings(SourceSettings):
    """The keys of `environment`. A run has this section only if it is given."""

    column: str = "environment"  # the column whose value chooses among several environments
    choices: dict[str, SourceSettings] = field(default_factory=dict)  # by-column: the keys of each, by that value

    max_turns: Count = 10  # the most replies in an episode; `sampling.max_new_tokens` limits each
    max_tokens: Count | None = None  # of all the replies of an episode together
    max_context: Count | None = None  # the most tokens that the model reads at once; by default what the others allow
    max_observation_tokens: Count = 1024  # a longer observation loses its middle
    timeout: Positive = 60.0  # the seconds that one call of a tool or of the environment may take

    concurrency: Count | None = None  # the episodes that the whole run has open at once; by default 512 for each rank
    fixed_order: bool = False  # turns are sampled in rounds, so that a run repeats bit for bit
    max_failures: Count = 32  # the broken episodes in a row that stop the run

    def __post_init__(self) -> None:
        if self.name == "by-column" and not self.choices:
            raise Problem(
                "environment.choices",
                "environment.choices needs a value, such as {game: {name: custom, target: 'game.py:Guess'}}.",
            )
        for key, source in self.sources():
            source.check_source(key)
            if source.name == "by-column" and source is not self:
                raise Problem(f"{key}.name", f"{key}.name must be tools, custom, mcp or openenv.")

    def sources(self) -> Iterator[tuple[str, SourceSettings]]:
        """This section and any choices that are in use, each after its key."""
        yield "environment", self
        if self.name == "by-column":
            yield from ((f"environment.choices.{label}", choice) for label, choice in self.choices.items())

    def most_sampled(self, max_new_tokens: int) -> int:
        """The most tokens in all the replies of an episode, if each may have `max_new_tokens`."""
        of_all_turns = self.max_turns * max_new_tokens
        return min(of_all_turns, self.max_tokens or of_all_turns)

    def context(self, longest_prompt: int, max_new_tokens: int, longest_row: float) -> int:
        """The value of `max_context`, for models that read rows of up to `longest_row` tokens."""
        needed = longest_prompt + self.most_sampled(max_new_tokens) + self.max_turns * self.max_observation_tokens
        return self.max_context or int(min(longest_row, max(needed, LEAST_CONTEXT)))
