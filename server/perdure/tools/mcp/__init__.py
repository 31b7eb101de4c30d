"""Tools from MCP servers. `tools` is the middleware, over one `connection` for each server."""
