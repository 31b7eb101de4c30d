"""The web console. It reaches the daemon through `perdure.client` alone, with each person's own token."""

from perdure.web.console.app import running_console as running_console
