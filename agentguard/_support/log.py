"""Writes events through structlog, or to the `agentguard` logger if structlog is not set up."""

import contextlib
import functools
import logging
import sys
from typing import Any

_STANDARD_LOGGER = logging.getLogger("agentguard")


def wants(level: int) -> bool:
    return level > logging.DEBUG and (_STANDARD_LOGGER.isEnabledFor(level) or _uses_structlog())


def write(event: str, level: int, fields: dict[str, Any]) -> None:
    import structlog

    # Left unconfigured, structlog prints to standard output, which may be a protocol's stream.
    logger = structlog.get_logger("agentguard") if _uses_structlog() else _standard_route()
    with contextlib.suppress(Exception):  # A broken log must not fail the call.
        getattr(logger, logging.getLevelName(level).lower())(event, **fields)


def _uses_structlog() -> bool:
    # A program that has not imported structlog cannot have configured it.
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return is_configured is not None and bool(is_configured())


@functools.cache
def _standard_route() -> Any:
    import structlog

    return structlog.wrap_logger(
        _STANDARD_LOGGER,
        processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
        wrapper_class=structlog.BoundLogger,
        cache_logger_on_first_use=True,
    )
