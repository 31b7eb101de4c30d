"""The daemon's own log: structlog to standard error, with libraries' records in the same form."""

import logging
import sys
from collections.abc import Callable

import structlog
from structlog.typing import EventDict, Processor

from perdure.kernel import default_redactor

_CHATTY_LIBRARIES = (
    "alembic",
    "httpx2",
    "httpcore2",
    "openai",
    "anthropic",
    "mcp",
    "grpc",
    "uvicorn",
    "asyncio",
)

annotators: list[Callable[[], dict[str, str]]] = []
"""Each is asked for fields to add to every line."""


def configure_logging(level: str, format: str) -> None:
    """`format` is "json", "text", or "auto" for text on a terminal and JSON elsewhere."""
    as_text = format == "text" or (format == "auto" and sys.stderr.isatty())
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True, pad_event_to=24)
        if as_text
        else structlog.processors.JSONRenderer()
    )
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if as_text else "iso", utc=not as_text),
        structlog.processors.format_exc_info,
        _redact,
        _annotate,
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    for name in _CHATTY_LIBRARIES:  # Below this they print URLs and headers.
        logging.getLogger(name).setLevel(logging.WARNING)


def standard_logger() -> object:
    """For a daemon inside an application: redacted lines for the logger `perdure`, with nothing set up."""
    return structlog.wrap_logger(
        logging.getLogger("perdure"),
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.contextvars.merge_contextvars,
            structlog.processors.format_exc_info,
            _redact,
            structlog.dev.ConsoleRenderer(colors=False, repr_native_str=True, pad_event_to=0),
        ],
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def _annotate(logger: object, method: str, line: EventDict) -> EventDict:
    for annotator in annotators:
        line.update(annotator())
    return line


def _redact(logger: object, method: str, line: EventDict) -> EventDict:
    return line | default_redactor({key: value for key, value in line.items() if not key.startswith("_")})  # type: ignore[no-any-return]
