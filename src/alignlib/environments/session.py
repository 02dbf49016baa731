"""The other side of an episode, as the loop over turns sees it."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from alignlib.core import secrets
from alignlib.core.batch import Record
from alignlib.core.secrets import bearer_token
from alignlib.environments.base import Observation
from alignlib.environments.settings import SourceSettings

Schema = dict[str, Any]  # a tool's description, in OpenAI's form


class ToolError(Exception):
    """A server's answer that a call has failed. The model reads the text as it is."""


@dataclass(frozen=True)
class Tool:
    """Something that the model may call."""

    schema: Schema
    run: Callable[[dict[str, Any]], Awaitable[Any]]  # from the call's arguments
    has_state: bool = False  # then it waits for the earlier such calls of its turn

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


def schema_of(name: str, description: str | None, parameters: dict[str, Any]) -> Schema:
    parameters = {"type": "object", "properties": {}} | parameters
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


class Session:
    """One episode's environment. This base has no tools, and ends at the first reply that calls none.

    The loop gives each method `environment.timeout`, except for `open`.
    """

    title = "The environment"  # as a message starts
    instance: Any = None  # of the user's class

    async def open(self) -> None:
        """Takes what may have to be waited for, under a time limit of its own."""

    async def reset(self, record: Record, seed: int) -> str:
        """Starts the episode. Returns any text that follows the prompt."""
        return ""

    def tools(self) -> list[Tool]:
        """The environment's tools, which are known once `reset` has returned."""
        return []

    async def step(self, response: str) -> Observation:
        return Observation(done=True)

    async def final_reward(self) -> float:
        return 0.0

    async def close(self) -> None:
        """Frees what the session holds. It is called even if `open` or `reset` has failed."""


class Source:
    """Makes a `Session` for each episode, as the settings under `key` describe it. This base makes plain ones."""

    def __init__(self, key: str, settings: SourceSettings, timeout: float) -> None:
        self.key, self.settings, self.timeout = key, settings, timeout
        if settings.token_variable:
            secrets.declared.add(settings.token_variable)

    def session(self) -> Session:
        return Session()

    def known_tools(self) -> list[Schema]:
        """The tools that are known with no instance and no server."""
        return []

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses data that lacks a column which `reset` needs."""

    async def check_server(self) -> None:
        """Raises a `UserError` if a package is missing, or a server does not answer."""

    async def close(self) -> None:
        """Ends what the sessions have shared."""

    def headers(self) -> dict[str, str]:
        """The HTTP headers of each request to a server."""
        token = bearer_token(self.key, self.settings.token_variable)
        return {"Authorization": f"Bearer {token}"} if token else {}
