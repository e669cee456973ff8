"""Suppresses library logs that contain push endpoints or Apprise URLs, both of which are credentials."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

_is_suppressed: ContextVar[bool] = ContextVar("is_httpx_logging_suppressed", default=False)


def _is_logging_enabled(_record: logging.LogRecord) -> bool:
    return not _is_suppressed.get()


@contextlib.contextmanager
def suppress_httpx_logging() -> Iterator[None]:
    """Suppresses, in the current task only, the URLs that httpx logs and the headers that httpcore logs."""
    for name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
        logging.getLogger(name).addFilter(_is_logging_enabled)
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def suppress_apprise_logging() -> None:
    """Disables these loggers process-wide: Apprise uses its own threads, and its redaction is incomplete."""
    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
        logger = logging.getLogger(name)
        logger.disabled = True
        logger.setLevel(logging.CRITICAL + 1)  # Child loggers inherit the level.
