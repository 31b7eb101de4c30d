"""The agents as an MCP server: a client of the gRPC API that keeps nothing between requests."""

from perdure.web.mcp.endpoint import PATH as PATH, route as route
