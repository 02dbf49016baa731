name: mcp
