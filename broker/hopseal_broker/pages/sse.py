"""Updates a fragment of an open page through server-sent events."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.responses import Response

from hopseal_broker.observability import request_context
from hopseal_broker.pages.context import PageContext
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.models import UserSession

HEARTBEAT_SECONDS = 15  # Proxies close idle connections.


@dataclass(frozen=True, slots=True)
class Fragment:
    version: str  # The page replaces the fragment only when this changes, to preserve focus and scroll position.
    html: str
    summary: str  # Announced by screen readers when the fragment changes.
    expires_at: int | None  # When the fragment becomes outdated without a change event.


FragmentRenderer = Callable[[UserSession], Awaitable[Fragment]]

_HEARTBEAT_EVENT = format_sse_event(comment="unchanged")
_SIGNED_OUT_EVENT = format_sse_event(event="signed-out", data_str="{}")


async def stream_fragments(page_context: PageContext, render_fragment: FragmentRenderer) -> Response:
    """Streams each new version of a fragment until the session ends."""
    session = await page_context.sessions.load_session()
    request_context.get_request_context().is_long_poll = True
    if session:
        await render_fragment(session)  # Raises any authorization error before the status line is sent.
    events = _generate_events(page_context, session, render_fragment)
    return EventSourceResponse(events, headers={"X-Accel-Buffering": "no"})


async def _generate_events(
    page_context: PageContext, session: UserSession | None, render_fragment: FragmentRenderer
) -> AsyncIterator[bytes]:
    watchers = page_context.store.watchers
    sent_version = None
    if session:
        # Every change to a user's approvals or sessions is published to their inbox topic.
        with watchers.watch(change_events.build_inbox_topic(session.principal)) as watch:
            try:
                while await page_context.sessions.load_session():
                    if watchers.is_draining:
                        return
                    fragment = await render_fragment(session)
                    yield _HEARTBEAT_EVENT if fragment.version == sent_version else _format_event(fragment)
                    sent_version = fragment.version
                    next_change_at = min(fragment.expires_at or session.expires_at, session.expires_at)
                    await watch.wait(min(next_change_at - time.time(), HEARTBEAT_SECONDS))
            except DatabaseUnavailable:
                return  # The page shows an offline notice and reconnects.
    yield _SIGNED_OUT_EVENT


def _format_event(fragment: Fragment) -> bytes:
    data = json.dumps({"version": fragment.version, "html": fragment.html, "summary": fragment.summary})
    return format_sse_event(event="part", data_str=data)
