"""Every use of a2a-sdk's private or unexported API. The dependency is pinned to the minor version that is tested.

If a name is missing, the import or the call fails. No check is ever skipped.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from a2a.client.transports.http_helpers import parse_sse_stream
from a2a.compat.v0_3.versions import is_legacy_version
from a2a.plugins._sentinels import STREAM_END
from a2a.server.agent_execution import SimpleRequestContextBuilder
from a2a.server.cluster import LegacyTaskStoreAdapter, VersionedDatabaseTaskStore
from a2a.server.events import EventQueue
from a2a.server.owner_resolver import resolve_user_scope
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.tasks import (
    DatabasePushNotificationConfigStore,
    DatabaseTaskStore,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
)
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils._jcs import CanonicalizationError, canonicalize

from hopseal.errors import HopsealError

__all__ = [
    "STREAM_END",
    "CanonicalizationError",
    "agent_card_to_dict",
    "append_artifact_to_task",
    "canonicalize",
    "close_event_queue",
    "create_database_table",
    "get_task_table",
    "has_context_id_generator",
    "has_custom_owner_resolver",
    "is_legacy_version",
    "parse_sse_stream",
    "suppress_event_stream_warning",
]

_EVENT_STREAM_WARNING = "A VersionedTaskStore was configured without an event_stream"


def has_custom_owner_resolver(store: object) -> bool:
    store = _unwrap_store(store)
    if isinstance(store, InMemoryTaskStore):
        resolver = _get_attribute(store, "_impl", "owner_resolver")
    elif isinstance(
        store, DatabaseTaskStore | DatabasePushNotificationConfigStore | InMemoryPushNotificationConfigStore
    ):
        resolver = _get_attribute(store, "owner_resolver")
    else:  # A custom store class may have no `owner_resolver`.
        resolver = getattr(store, "owner_resolver", resolve_user_scope)
    return resolver is not resolve_user_scope


def get_task_table(store: object) -> tuple[Any, str] | None:
    """Return the engine and table name of one of a2a-sdk's database task stores, or None for any other store."""
    store = _unwrap_store(store)
    if not isinstance(store, DatabaseTaskStore):
        return None
    return _get_attribute(store, "engine"), _get_attribute(store, "task_model", "__tablename__")


async def create_database_table(store: object) -> None:
    """Create the table of one of a2a-sdk's database stores, which would otherwise do so in its first request."""
    if isinstance(store, LegacyTaskStoreAdapter):
        store = _unwrap_store(store)
    if isinstance(store, DatabaseTaskStore | VersionedDatabaseTaskStore | DatabasePushNotificationConfigStore):
        await store.initialize()


def has_context_id_generator(builder: object) -> bool:
    is_stock_builder = isinstance(builder, SimpleRequestContextBuilder)
    return is_stock_builder and _get_attribute(builder, "_context_id_generator") is not None


async def close_event_queue(queue: EventQueue) -> None:
    """Close the queue that an executor was given, which makes a2a-sdk release the task's memory and its streams."""
    await _get_attribute(queue, "close")(immediate=False)


@contextlib.contextmanager
def suppress_event_stream_warning() -> Iterator[None]:
    """The warning does not apply: the plugin serves a subscription at another worker from the task store."""

    def filter_record(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_EVENT_STREAM_WARNING)

    logger = logging.getLogger(DefaultRequestHandler.__module__)
    logger.addFilter(filter_record)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _EVENT_STREAM_WARNING)
            yield
    finally:
        logger.removeFilter(filter_record)


def _unwrap_store(store: object) -> object:
    if isinstance(store, VersionedDatabaseTaskStore):
        return _get_attribute(store, "as_task_store")
    if isinstance(store, LegacyTaskStoreAdapter):
        return _get_attribute(store, "store")
    return store


def _get_attribute(instance: object, *path: str) -> Any:
    value: Any = instance
    try:
        for name in path:
            value = getattr(value, name)
    except AttributeError:
        raise HopsealError(
            f"This version of a2a-sdk has no {type(instance).__name__}.{'.'.join(path)}, which Hopseal's guards need. "
            "Install a version in the range that Hopseal requires."
        ) from None
    return value
