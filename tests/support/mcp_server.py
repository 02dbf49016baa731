"""A real MCP server: on stdio, or with a port over HTTP."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, notes = MCPServer("test", log_level="ERROR"), []


@server.tool()
def note(number: int) -> str:
    """Notes a number, and returns all so far."""
    if number < 0:
        raise ToolError("too low")
    notes.append(number)
    return str(notes)


@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
