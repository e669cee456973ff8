"""Rotating the broker's keys."""

import asyncio
import json

import pytest
from joserfc import jwt
from joserfc.errors import InvalidKeyIdError
from joserfc.jwk import KeySet

from hopseal_broker.store.oauth import signing_keys
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command
from tests.support.signing import decode_claims, decode_header

DAY_SECONDS = 86400


async def fetch_jwks(oauth, name="jwks"):
    return KeySet.import_key_set(assert_success(await oauth.get(f"{oauth.broker.issuer}/{name}")))


@pytest.mark.both_databases
@pytest.mark.broker(key_rotation_days=1, chain_seconds=2 * DAY_SECONDS)
async def test_a_key_is_published_before_it_signs_and_outlasts_its_leases(oauth, broker, alice, advance_clock):
    receipt = assert_success(await oauth.redeem(await oauth.get_approval_token(alice)))["receipt"]
    lease = (await oauth.create_chain())["lease"]

    async def advance_and_rotate(seconds):
        advance_clock(seconds)
        await asyncio.gather(broker.broker.background_tasks.rotate_keys(), broker.broker.background_tasks.rotate_keys())

    await advance_and_rotate(DAY_SECONDS - 3600)
    cached_jwks = await fetch_jwks(oauth)
    old_kid, new_kid = (key.kid for key in cached_jwks)
    assert decode_header(assert_success(await oauth.refresh("app", lease, "travel"))["access_token"])["kid"] == old_kid
    await advance_and_rotate(3601)
    hop = assert_success(await oauth.refresh("app", lease, "travel"))["access_token"]
    assert jwt.decode(hop, cached_jwks).header["kid"] == new_kid

    await advance_and_rotate(31 * DAY_SECONDS)
    with pytest.raises(InvalidKeyIdError):
        jwt.decode(receipt, await fetch_jwks(oauth))
    assert jwt.decode(receipt, await fetch_jwks(oauth, "receipt-jwks")).header["kid"] == old_kid
    assert (await broker.broker.store.read(signing_keys.list_signing_keys))[0].sealed is None


async def test_manual_rotation_leaves_existing_tokens_valid(oauth, broker):
    chain = await oauth.create_chain()
    page = await oauth.read_feed("travel")
    for _ in range(2):
        await run_broker_command(broker, "key", "rotate")
    assert (await oauth.read_feed("travel", cursor=page["cursor"], keys=page["keys"], wait=30))["keys"] != page["keys"]
    key_reports = json.loads((await run_broker_command(broker, "key", "list", "--json")).stdout)
    assert [key["state"] for key in key_reports] == ["signing", "next"]
    assert [key.kid for key in await fetch_jwks(oauth)] == [key["kid"] for key in key_reports]
    assert_success(await oauth.exchange("travel", chain["travel"], "booking"))


@pytest.mark.both_databases
async def test_immediate_rotation_invalidates_everything_the_old_key_signed(oauth, broker, alice, advance_clock):
    chain = await oauth.create_chain()
    page = await oauth.read_feed("mallory")
    receipt = assert_success(await oauth.redeem(await oauth.get_approval_token(alice, chain=chain)))["receipt"]
    await run_broker_command(broker, "key", "rotate", "--now")
    await oauth.read_feed("mallory", cursor=page["cursor"], keys=page["keys"], wait=30)
    assert_oauth_error(await oauth.refresh("app", chain["lease"], "travel"), "invalid_grant", "unknown key")
    keys = await fetch_jwks(oauth, "receipt-jwks")
    with pytest.raises(InvalidKeyIdError):
        jwt.decode(receipt, keys)
    result = await run_broker_command(broker, "chain", "show", decode_claims(receipt)["txn"], "--json")
    report = json.loads(result.stdout)
    assert jwt.decode(report["approvals"][0]["receipt"], keys).claims == decode_claims(receipt)
    advance_clock(2)
    await oauth.create_chain()
