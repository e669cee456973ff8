"""Long polling with the `Prefer: wait` header (RFC 7240)."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hopseal_broker.oauth.request import AgentRequest
from hopseal_broker.observability import request_context
from hopseal_broker.store.engine.change_events import Watch

MAX_WAIT_SECONDS = 30
_PREFER_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,9})\b', re.IGNORECASE)  # RFC 7240 §4.3


def compute_wait_deadline(request: AgentRequest) -> float:
    """Returns the time at which the long poll ends. Without `Prefer: wait`, that is `request.now`."""
    preference = _PREFER_WAIT.search(",".join(request.http.headers.getlist("Prefer")))
    request_context.get_request_context().is_long_poll = preference is not None
    if preference is None:
        return request.now
    return request.now + min(int(preference[1]), MAX_WAIT_SECONDS)


@contextmanager
def watch_topics(request: AgentRequest, *topics: str) -> Iterator[Watch]:
    """Subscribes to `topics`, and counts the subscription against the agent's limit on long polls."""
    with (
        request.broker.limits.track_long_poll(request.agent_id),
        request.broker.store.watchers.watch(*topics) as watch,
    ):
        yield watch
