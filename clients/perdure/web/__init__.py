"""What perdure serves over HTTP: the console, the AG-UI endpoint and the eval viewer."""
