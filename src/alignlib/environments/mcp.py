"""The tools of an MCP server, through the `mcp` package."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from alignlib.core.errors import Problem, first_line
from alignlib.environments.base import BrokenEnvironment
from alignlib.environments.calls import CallFailed, within
from alignlib.environments.session import Session, Source, Tool, ToolError, schema_of

LEAST_START_SECONDS = 60  # for a server to start, however quick its tools must be


class McpSource(Source):
    """One connection for all of a rank's episodes, which is made again if it is lost, or one for each episode."""

    _shared: "_Connection | None" = None

    @property
    def title(self) -> str:
        if self.settings.url:
            return f"The MCP server {self.settings.url.partition('?')[0]}"
        return f"The MCP server {shlex.join(self.settings.command)}"

    def session(self) -> Session:
        return _McpSession(self)

    def connection(self) -> "_Connection":
        if self.settings.isolated:
            return _Connection(self)
        if not self._shared or self._shared.is_lost:
            self._shared = _Connection(self)
        return self._shared

    async def check_server(self) -> None:
        if not find_spec("mcp"):
            raise Problem(f"{self.key}.name", "An MCP server needs the package mcp. Run `pip install 'alignlib[mcp]'`.")
        self.headers()
        key = f"{self.key}.url" if self.settings.url else f"{self.key}.command"
        session = self.session()
        try:
            await session.open()
        except CallFailed as failure:
            reason = failure.error or "It does not answer."
            raise Problem(key, f"{self.title} cannot be used. Check {key}. {reason}") from failure
        finally:
            await session.close()
        if not session.tools():
            raise Problem(key, f"{self.title} has no tools. Check {key}.")

    async def close(self) -> None:
        if self._shared:
            await self._shared.close()
            self._shared = None

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        if self.settings.url:
            async with (
                httpx2.AsyncClient(headers=self.headers(), timeout=None) as http,
                mcp.Client(streamable_http_client(self.settings.url, http_client=http)) as client,
            ):
                yield client
        else:
            program, *arguments = self.settings.command
            server = mcp.StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
            async with mcp.Client(server) as client:
                yield client


class _Connection:
    """A client and its tools. One task holds it open, as the package needs it closed by the task that opened it."""

    def __init__(self, source: McpSource) -> None:
        self.source, self.is_lost, self._reason = source, False, "The connection was closed."
        self.tools: list[Tool] = []
        self._settled, self._unwanted = asyncio.Event(), asyncio.Event()
        self._holder = asyncio.ensure_future(self._hold())

    async def opened(self) -> None:
        await self._settled.wait()
        if self.is_lost:
            raise BrokenEnvironment(self._reason)

    async def close(self) -> None:
        self._unwanted.set()
        if not self._settled.is_set():
            self._holder.cancel()
        await asyncio.wait([self._holder], timeout=self.source.timeout)

    async def _hold(self) -> None:
        try:
            async with self.source.client() as self._client:
                page = await self._client.list_tools()
                listed = list(page.tools)
                while page.next_cursor:
                    page = await self._client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
                self.tools = [
                    Tool(schema_of(each.name, each.description, each.input_schema), partial(self._call, each.name))
                    for each in listed
                ]
                self._settled.set()
                await self._unwanted.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._reason = f"{type(error).__name__}: {first_line(error)}"
        finally:
            self.is_lost = True
            self._settled.set()

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        import mcp

        if self.is_lost:
            raise BrokenEnvironment(self._reason)
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, mcp.MCPError) and error.code != mcp.types.CONNECTION_CLOSED:
                raise ToolError(error.message) from error
            self.is_lost = True
            self._unwanted.set()
            raise BrokenEnvironment(f"The connection was lost: {first_line(error)}") from error
        text = text_of_content([block.model_dump() for block in result.content])
        if result.is_error:
            raise ToolError(text)
        return text or result.structured_content or ""


def text_of_content(blocks: list[dict[str, Any]]) -> str:
    """The text of an MCP result's blocks. Each block of another kind leaves a mark."""
    texts = (block.get("text", (block.get("resource") or {}).get("text")) for block in blocks)
    return "\n".join(f"[{block['type']}]" if text is None else text for block, text in zip(blocks, texts, strict=True))


class _McpSession(Session):
    def __init__(self, source: McpSource) -> None:
        self.source, self.title = source, source.title
        self._connection: _Connection | None = None

    async def open(self) -> None:
        self._connection = self.source.connection()
        await within(max(self.source.timeout, LEAST_START_SECONDS), self.title, self._connection.opened())

    def tools(self) -> list[Tool]:
        return self._connection.tools if self._connection else []

    async def close(self) -> None:
        if self._connection and self.source.settings.isolated:
            await self._connection.close()
