"""An OpenEnv server, through its WebSocket. Each episode has a connection, and so an environment, of its own."""

import asyncio
import json
import re
import time
from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import requests

from alignlib.core.batch import Record
from alignlib.core.errors import Problem, first_line, suggest
from alignlib.data.columns import cell
from alignlib.environments.base import BrokenEnvironment, Observation
from alignlib.environments.calls import CallFailed, within
from alignlib.environments.mcp import text_of_content
from alignlib.environments.session import Session, Source, Tool, ToolError, schema_of

ACT = "act"  # the tool through which the model takes an action that is more than a text
LONGEST_PAUSE = 0.5  # the seconds between two attempts to get a place on a full server


class OpenEnvSource(Source):
    """Learns from the server's schema how a reply becomes an action."""

    action: dict[str, Any]  # the JSON schema, without the `metadata` that every action has
    last_answer = 0.0  # when the server last answered one of this rank's episodes

    @property
    def title(self) -> str:
        return f"The OpenEnv server at {str(self.settings.url).partition('?')[0]}"

    def address(self, path: str, scheme: str = "http") -> str:
        parts = urlsplit(str(self.settings.url))
        base = parts.path.rstrip("/").removesuffix("/ws")
        return parts._replace(scheme=re.sub("^(http|ws)", scheme, parts.scheme), path=f"{base}/{path}").geturl()

    def session(self) -> Session:
        return _OpenEnvSession(self)

    def check_columns(self, columns: Collection[str]) -> None:
        for name in self.settings.columns:
            if name.lower() not in {each.strip().lower() for each in columns}:
                key = f"{self.key}.columns"
                raise Problem(key, f"{key}: {name} is not a column of the data. {suggest(name, columns)}")

    async def check_server(self) -> None:
        if not find_spec("websockets"):
            message = "An OpenEnv server needs the package websockets. Run `pip install 'alignlib[openenv]'`."
            raise Problem(f"{self.key}.name", message)
        get = partial(requests.get, self.address("schema"), headers=self.headers(), timeout=self.timeout)
        try:
            reply = await asyncio.to_thread(get)
            reply.raise_for_status()
            action = reply.json()["action"]
            fields = {name: each for name, each in action.get("properties", {}).items() if name != "metadata"}
        except (requests.RequestException, KeyError, TypeError) as error:
            key = f"{self.key}.url"
            reason = "no connection" if isinstance(error, requests.ConnectionError) else first_line(error)
            raise Problem(key, f"{self.title} gave no schema ({reason:.80}). Start it, or check {key}.") from error
        self.action = action | {"properties": fields}

    @property
    def has_own_tools(self) -> bool:
        """Whether the environment is one of those that offer MCP tools through their actions."""
        return "tool_name" in self.action["properties"]

    @property
    def text_field(self) -> str | None:
        """The field of an action that is nothing but a text."""
        fields = self.action["properties"]
        if len(fields) == 1 and all(each.get("type") == "string" and "enum" not in each for each in fields.values()):
            return next(iter(fields))
        return None


class _Refused(Exception):
    """The server has answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        reasons = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in data.get("errors") or ()]
        super().__init__("; ".join(reasons) or data.get("message"))
        self.code = data.get("code")


class _OpenEnvSession(Session):
    def __init__(self, source: OpenEnvSource) -> None:
        self.source, self.title = source, source.title
        self._socket: Any = None
        self._tools: list[Tool] = []
        self._owed = 0  # the answers that the server has yet to give, which includes those of calls that timed out

    async def open(self) -> None:
        """Waits for a place on a full server, for as long as other episodes get on."""
        source, began, pause = self.source, time.monotonic(), 0.01
        while not await within(source.timeout, self.title, self._connect()):
            if time.monotonic() > max(began, source.last_answer) + source.timeout:
                raise CallFailed(
                    f"{self.title} has no free session. Set environment.concurrency to its max_concurrent_envs.", None
                )
            await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))

    async def reset(self, record: Record, seed: int) -> str:
        source = self.source
        arguments = {"seed": seed} | {name: cell(record, name) for name in source.settings.columns}
        text = _observation(await self._ask("reset", arguments)).text
        if source.has_own_tools:
            listed = (await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
            schemas = [schema_of(each["name"], each["description"], each["input_schema"]) for each in listed]
            self._tools = [Tool(each, partial(self._call, each["function"]["name"]), True) for each in schemas]
        elif not source.text_field:
            parameters = {
                key: each for key, each in source.action.items() if key in ("properties", "required", "$defs")
            }
            description = source.action.get("description") or "Takes an action."
            self._tools = [Tool(schema_of(ACT, description, parameters), self._act, True)]
        return f"\n\n{text}" if text else ""

    def tools(self) -> list[Tool]:
        return self._tools

    async def step(self, response: str) -> Observation:
        if not (name := self.source.text_field):
            return await super().step(response)
        try:
            return await self._act({name: response})
        except ToolError as error:  # such as an empty text, which is the model's doing
            return Observation(f"Error: {error}")

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await socket.close()

    async def _connect(self) -> bool:
        """Whether the server had room. A full one says so, and hangs up."""
        from websockets.asyncio.client import connect

        source = self.source
        self._socket = await connect(
            source.address("ws", "ws"), additional_headers=source.headers(), max_size=None, ping_interval=None
        )
        try:
            await self._ask("state")
        except _Refused as refusal:
            if refusal.code == "CAPACITY_REACHED":
                await self.close()
                return False
            raise
        return True

    async def _act(self, action: dict[str, Any]) -> Observation:
        return _observation(await self._stepped(action))

    async def _call(self, name: str, arguments: dict[str, Any]) -> Observation:
        data = await self._stepped({"type": "call_tool", "tool_name": name, "arguments": arguments})
        result, error = data["observation"].get("result"), data["observation"].get("error")
        if error:
            raise ToolError(error["message"])
        if isinstance(result, dict) and isinstance(result.get("content"), list):
            result = text_of_content(result["content"])
        return _observation(data | {"observation": {"result": result}})

    async def _stepped(self, action: dict[str, Any]) -> dict[str, Any]:
        try:
            return await self._ask("step", action)
        except _Refused as refusal:
            if refusal.code == "VALIDATION_ERROR" or self._tools:  # as an exception in any other tool
                raise ToolError(str(refusal)) from refusal
            raise

    async def _ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        message = {"type": kind} if data is None else {"type": kind, "data": data}
        self._owed += 1
        try:
            try:
                await self._socket.send(json.dumps(message, default=str))
            except ConnectionClosed:  # it may have said why
                self._owed = 1
            while self._owed:
                answer = json.loads(await self._socket.recv())
                self._owed -= 1
        except ConnectionClosed as error:
            raise BrokenEnvironment(f"The connection was lost: {error}") from error
        if answer["type"] == "error":
            raise _Refused(answer["data"])
        self.source.last_answer = time.monotonic()
        return answer["data"]


def _observation(data: dict[str, Any]) -> Observation:
    """An observation with one field that is a text is read as that text, and any other as JSON."""
    fields = {name: value for name, value in data["observation"].items() if name != "metadata" and value is not None}
    texts = [value for value in fields.values() if isinstance(value, str)]
    text = "".join(texts) if len(texts) == len(fields) <= 1 else json.dumps(fields, ensure_ascii=False)
    return Observation(text, data.get("reward") or 0.0, bool(data.get("done")))
