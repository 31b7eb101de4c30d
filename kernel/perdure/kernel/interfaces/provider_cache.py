"""Where a provider may keep work from one of a session's calls for the next."""

from contextvars import ContextVar
from typing import Any

provider_cache: ContextVar[dict[object, Any] | None] = ContextVar("provider_cache", default=None)
"""Set during a turn's model call. It is emptied when the run ends, or has no job running."""
