"""The approval feed: the states of the approvals whose path includes the calling agent."""

import time
from collections.abc import Iterable

from hopseal.wire.constants import MAX_APPROVAL_IDS
from hopseal_broker.errors import InvalidRequest
from hopseal_broker.oauth import long_polling, paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.parameters import Parameter, index_by_name
from hopseal_broker.store.approvals import approval_feed
from hopseal_broker.store.approvals.approval_feed import ApprovalStatus, Cursor
from hopseal_broker.store.engine import change_events


async def read_approval_feed(request: AgentRequest) -> ResponseBody:
    cursor = request.form.get("cursor")
    approval_ids = request.form.get("approval_ids")
    if cursor is not None and approval_ids is not None:
        raise InvalidRequest("Send either cursor or approval_ids, not both.")
    await request.consume_credentials()
    if approval_ids is None:
        return await _wait_for_changes(request, Cursor.parse(cursor or ""))
    approvals = await request.broker.store.read(approval_feed.list_statuses, request.agent_id, approval_ids.split())
    return {"approvals": _serialize_approvals(approvals)}


async def _wait_for_changes(request: AgentRequest, cursor: Cursor | None) -> ResponseBody:
    store = request.broker.store
    deadline = long_polling.compute_wait_deadline(request)
    with long_polling.watch_topics(request, change_events.build_agent_approvals_topic(request.agent_id)) as watch:
        while True:
            timeline = store.database.timeline
            page = await store.read(
                approval_feed.list_changes, request.agent_id, cursor, timeline=timeline, now=time.time()
            )
            if page.approvals or page.has_gap or time.time() >= deadline or store.watchers.is_draining:
                break
            cursor = page.cursor
            await watch.wait(deadline - time.time())
    return {
        "approvals": _serialize_approvals(page.approvals),
        "cursor": page.cursor.encode(),
        "more": page.has_more,
        "gap": page.has_gap,
    }


def _serialize_approvals(approvals: Iterable[ApprovalStatus]) -> list[dict[str, str]]:
    now = time.time()
    return [
        {"id": approval.id, "chain_id": approval.chain_id, "state": approval.compute_state(now)}
        for approval in approvals
    ]


ENDPOINT = EndpointDeclaration(
    path=paths.APPROVAL_FEED,
    handler=read_approval_feed,
    summary="Follow the approvals whose path includes the caller",
    description="Lists the approvals that were created or changed after cursor, or else those in approval_ids. "
    "An expiry is not listed as a change. A disabled agent may also call this endpoint.",
    parameters=index_by_name(
        Parameter(
            "cursor",
            f"From the previous response, and valid for {approval_feed.CURSOR_LIFETIME_SECONDS} s. Without a valid "
            "one, the response is immediate, reports a gap, and starts at the oldest retained change.",
            format="display_text",
            max_length=64,
        ),
        Parameter(
            "approval_ids",
            f"Up to {MAX_APPROVAL_IDS} space-separated IDs, instead of cursor. The response is immediate. It omits "
            "both an unknown ID and an approval whose path does not include the caller.",
            pattern=f"[0-9a-f]{{32}}( [0-9a-f]{{32}}){{0,{MAX_APPROVAL_IDS - 1}}}",
        ),
    ),
    supports_long_polling=True,
    allow_disabled_client=True,  # A disabled agent's waiting tasks must learn that their approvals were cancelled.
)
