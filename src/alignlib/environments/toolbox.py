"""Running the tool calls of a reply. Whatever goes wrong with one becomes an observation."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from alignlib.core.errors import Problem
from alignlib.core.secrets import redacted
from alignlib.environments.base import BrokenEnvironment, Observation
from alignlib.environments.calls import CallFailed, within
from alignlib.environments.session import Schema, Tool, ToolError


def check_distinct(schemas: Sequence[Schema]) -> None:
    for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
        if count > 1:
            raise Problem("environment.tools", f"environment.tools: the model would have two tools called {name}.")


class Toolbox:
    """The tools of one episode. It adds what they do to `counts`."""

    def __init__(self, tools: Sequence[Tool], timeout: float, counts: Counter[str]) -> None:
        self.schemas = [tool.schema for tool in tools]
        check_distinct(self.schemas)
        self._tools, self._timeout, self._counts = {tool.name: tool for tool in tools}, timeout, counts
        self._one_at_a_time = asyncio.Lock()  # which lets those who wait go in order
        for name in self._tools:
            counts.update({f"tool_calls/{name}": 0, f"tool_errors/{name}": 0})

    async def run(self, calls: Sequence[dict[str, Any]]) -> list[Observation]:
        """The result of each call. They run side by side. Raises `CallFailed` only for a `BrokenEnvironment`."""
        outcomes = await asyncio.gather(*(self._run(**call["function"]) for call in calls), return_exceptions=True)
        observations = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            observations.append(outcome)
        return observations

    def malformed(self, fault: str) -> Observation:
        self._counts.update(["tool_calls", "tool_errors", "malformed_calls"])
        return Observation(f"Error: the tool call cannot be read: {fault}")

    async def _run(self, name: str, arguments: dict[str, Any]) -> Observation:
        counts = self._counts
        if name not in self._tools:  # no metric is named after it, as the model chose the name
            counts.update(["tool_calls", "tool_errors", "unknown_calls"])
            return Observation(f"Error: there is no tool {name:.80}. The tools are: {', '.join(self._tools)}.")
        counts.update(["tool_calls", f"tool_calls/{name}"])
        tool = self._tools[name]
        try:
            async with self._one_at_a_time if tool.has_state else nullcontext():
                return await within(self._timeout, f"The tool {name}", _observed(tool, arguments))
        except CallFailed as failure:
            error = failure.error
            if isinstance(error, BrokenEnvironment):
                raise
        counts.update(["tool_errors", f"tool_errors/{name}"])
        if error is None:
            counts.update(["timed_out_calls"])
            return Observation(f"Error: {name} gave no answer in {self._timeout:g} seconds.")
        reason = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        return Observation(f"Error: {redacted(reason)}")  # a client's error may quote its key


async def _observed(tool: Tool, arguments: dict[str, Any]) -> Observation:
    result = await tool.run(json.loads(json.dumps(arguments)))  # a copy, since the chat holds the arguments too
    if isinstance(result, Observation):
        return result
    if isinstance(result, dict | list | tuple):
        return Observation(json.dumps(result, ensure_ascii=False, default=str))
    return Observation(str(result))
