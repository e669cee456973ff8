"""The revocation feed: the revoked hops whose audience is the calling agent."""

import time

from hopseal_broker.oauth import long_polling, paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.parameters import Parameter, index_by_name
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.oauth import revocation_feed


async def read_revocation_feed(request: AgentRequest) -> ResponseBody:
    broker = request.broker
    audience = request.agent_id
    cursor = request.form.get("cursor")
    deadline = long_polling.compute_wait_deadline(request)
    await request.consume_credentials()
    client_keys_version = request.form.get("keys", broker.keys.version)
    topics = (change_events.build_feed_topic(audience), change_events.KEYS_LOADED_TOPIC)
    with long_polling.watch_topics(request, *topics) as watch:
        while True:
            page, next_cursor = await broker.store.read(
                revocation_feed.list_revocations_after, audience, cursor, now=time.time()
            )
            has_update = bool(page) or cursor is None or client_keys_version != broker.keys.version
            if has_update or time.time() >= deadline or broker.store.watchers.is_draining:
                break
            await watch.wait(deadline - time.time())
    return {
        "revoked": [{"jti": hop.hop_id, "exp": hop.expires_at} for hop in page],
        "cursor": next_cursor,
        "more": len(page) == revocation_feed.PAGE_SIZE,
        "keys": broker.keys.version,
    }


ENDPOINT = EndpointDeclaration(
    path=paths.FEED,
    handler=read_revocation_feed,
    summary="Follow the revocations of hops to the caller",
    description="A disabled agent may also call this endpoint. An entry may be delivered more than once.",
    parameters=index_by_name(
        Parameter(
            "cursor",
            "From the previous response. Without it, the response is immediate and covers every unexpired hop. "
            "An unknown cursor restarts the feed.",
            format="display_text",
            max_length=64,
        ),
        Parameter("keys", "From the previous response. If it is out of date, the response is immediate."),
    ),
    supports_long_polling=True,
    allow_disabled_client=True,  # A disabled agent needs the feed to cancel its running tasks.
)
