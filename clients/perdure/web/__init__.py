"""What perdure serves over HTTP: the console, the AG-UI and MCP endpoints, and the eval viewer."""
