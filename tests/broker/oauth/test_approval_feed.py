"""The approval feed's endpoint."""

import asyncio

import pytest

from hopseal.wire.constants import MAX_APPROVAL_IDS
from hopseal_broker.broker import Broker
from hopseal_broker.server.app import App
from hopseal_broker.store.approvals import approval_feed
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.support.oauth_client import OMIT, assert_oauth_error, assert_success
from tests.support.signing import decode_claims

UNKNOWN_ID = "0" * 32


async def read_feed(oauth, agent_id, *, wait=None, **form):
    headers = [("Prefer", f"wait={wait}")] if wait else []
    return assert_success(await oauth.call(agent_id, "/approval-feed", proof=OMIT, headers=headers, **form))


def build_entry(approval, state):
    claims = decode_claims(approval["notice"])
    return {"id": claims["approval_id"], "chain_id": claims["txn"], "state": state}


@pytest.mark.both_databases
async def test_only_agents_in_the_path_see_an_approval(oauth, alice, advance_clock):
    agent_ids = ("app", "travel", "booking", "payments", "mallory")
    cursors = {agent_id: (await read_feed(oauth, agent_id))["cursor"] for agent_id in agent_ids}
    approval = await oauth.create_approval()
    approval_ids = f"{build_entry(approval, '')['id']} {UNKNOWN_ID}"
    for agent_id, cursor in cursors.items():
        expected = [] if agent_id == "mallory" else [build_entry(approval, "pending")]
        page = await read_feed(oauth, agent_id, cursor=cursor)
        assert (page["approvals"], page["gap"], page["more"]) == (expected, False, False)
        assert (await read_feed(oauth, agent_id, cursor=page["cursor"]))["approvals"] == []
        assert await read_feed(oauth, agent_id, approval_ids=approval_ids) == {"approvals": expected}
    advance_clock(601)
    assert await read_feed(oauth, "app", approval_ids=approval_ids) == {"approvals": [build_entry(approval, "expired")]}


@pytest.mark.both_databases
async def test_long_poll_at_another_replica_lists_a_decision(oauth, broker, alice, monkeypatch):
    approval = await oauth.create_approval()
    cursor = (await read_feed(oauth, "app"))["cursor"]
    replica = await asyncio.to_thread(Broker, broker.config)
    is_waiting = asyncio.Event()
    read = replica.store.read

    async def record_read(query, *args, **kwargs):
        result = await read(query, *args, **kwargs)
        if query is approval_feed.list_changes:
            is_waiting.set()
        return result

    monkeypatch.setattr(replica.store, "read", record_read)
    replica_socket = bind_socket()
    replica_url = f"http://127.0.0.1:{replica_socket.getsockname()[1]}"
    async with serve_app(App(replica), replica_socket):
        long_poll = asyncio.create_task(read_feed(oauth, "app", cursor=cursor, wait=30, at=replica_url))
        await asyncio.wait_for(is_waiting.wait(), 20)
        await alice.deny(approval["url"])
        assert (await asyncio.wait_for(long_poll, 20))["approvals"] == [build_entry(approval, "denied")]


async def test_changes_are_paged_and_an_unusable_cursor_has_a_gap(
    oauth, advance_clock, purge_expired_rows, monkeypatch
):
    monkeypatch.setattr(approval_feed, "PAGE_SIZE", 2)
    entries = [build_entry(await oauth.create_approval(), "pending") for _ in range(3)]
    first = await read_feed(oauth, "app")
    second = await read_feed(oauth, "app", cursor=first["cursor"])
    assert first["approvals"] + second["approvals"] == entries
    assert (first["gap"], first["more"], second["gap"], second["more"]) == (True, True, False, False)

    seq, read_at, timeline = second["cursor"].split(".")
    for cursor in ("malformed", f"{seq}000.{read_at}.{timeline}", f"{seq}.{read_at}.9"):
        page = await read_feed(oauth, "app", cursor=cursor, wait=30)
        assert (page["gap"], page["approvals"]) == (True, entries[:2])
    advance_clock(62)
    await purge_expired_rows()
    page = await read_feed(oauth, "app", cursor=first["cursor"], wait=30)
    assert (page["gap"], page["approvals"]) == (True, [])


async def test_invalid_approval_ids_are_rejected(oauth):
    assert await read_feed(oauth, "app", approval_ids=" ".join([UNKNOWN_ID] * MAX_APPROVAL_IDS)) == {"approvals": []}
    for form, description in (
        ({"approval_ids": " ".join([UNKNOWN_ID] * (MAX_APPROVAL_IDS + 1))}, "approval_ids must match"),
        ({"approval_ids": "not-an-id"}, "approval_ids must match"),
        ({"approval_ids": UNKNOWN_ID, "cursor": "start"}, "not both"),
    ):
        assert_oauth_error(await oauth.call("app", "/approval-feed", **form), "invalid_request", description)
