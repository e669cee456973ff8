"""The revocation feed."""

import asyncio

import pytest

from hopseal_broker.store.oauth import revocation_feed
from tests.support.oauth_client import assert_success
from tests.support.signing import decode_claims

pytestmark = pytest.mark.both_databases


def list_revoked_ids(page):
    return [entry["jti"] for entry in page["revoked"]]


async def test_each_audience_receives_its_own_revocations_once(oauth):
    chain, cursor = await oauth.create_chain(), (await oauth.read_feed("payments"))["cursor"]
    long_poll = asyncio.create_task(oauth.read_feed("payments", cursor=cursor, wait=30))
    assert_success(await oauth.revoke("travel", chain["booking"]))
    page = await long_poll
    assert list_revoked_ids(page) == [decode_claims(chain["payments"])["jti"]]
    assert list_revoked_ids(await oauth.read_feed("travel")) == list_revoked_ids(await oauth.read_feed("mallory")) == []
    assert_success(await oauth.revoke("app", chain["lease"]))
    assert list_revoked_ids(await oauth.read_feed("payments", cursor=page["cursor"])) == []
    assert list_revoked_ids(await oauth.read_feed("travel")) == [decode_claims(chain["travel"])["jti"]]


async def test_revocation_reaches_a_hop_that_was_issued_by_a_clock_that_is_behind(oauth, advance_clock):
    chain = await oauth.create_chain()
    advance_clock(-5)
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    hop = assert_success(await oauth.refresh("booking", lease, "payments"))["access_token"]
    assert_success(await oauth.revoke("travel", chain["booking"]))
    assert decode_claims(hop)["jti"] in list_revoked_ids(await oauth.read_feed("payments"))


async def test_reader_catches_up_in_pages_with_expired_hops_too(oauth, advance_clock, monkeypatch):
    monkeypatch.setattr(revocation_feed, "PAGE_SIZE", 2)
    chains, page = [await oauth.create_chain() for _ in range(3)], await oauth.read_feed("payments")
    advance_clock(600)
    for chain in chains:
        assert_success(await oauth.revoke("app", chain["lease"]))
    first = await oauth.read_feed("payments", cursor=page["cursor"])
    second = await oauth.read_feed("payments", cursor=first["cursor"])
    assert (first["more"], second["more"]) == (True, False)
    assert list_revoked_ids(first) + list_revoked_ids(second) == [
        decode_claims(chain["payments"])["jti"] for chain in chains
    ]
    assert list_revoked_ids(
        await oauth.read_feed("payments", cursor="from-a-database-that-was-lost")
    ) == list_revoked_ids(first)


@pytest.mark.broker(chain_seconds=4 * 3600)
async def test_entry_outlasts_its_chain_and_a_cursor_does_not_move_with_its_hop(
    oauth, broker, advance_clock, purge_expired_rows
):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    hop = assert_success(await oauth.refresh("booking", lease, "payments"))["access_token"]
    advance_clock(3800)
    assert_success(await oauth.revoke("booking", hop))
    await purge_expired_rows()
    assert list_revoked_ids(await oauth.read_feed("payments", cursor="start")) == [decode_claims(hop)["jti"]]
    assert list_revoked_ids(await oauth.read_feed("payments", cursor=f"0.{decode_claims(hop)['jti']}")) == [
        decode_claims(hop)["jti"]
    ]
