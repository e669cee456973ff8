"""Requesting, polling and redeeming an approval."""

import asyncio
import hashlib
import json
from collections import Counter

import pytest
import rfc8785
from joserfc.jwk import ECKey

from hopseal_broker.testing import SoftwarePasskey
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK, CHARGE, PAYMENT
from tests.support.signing import OMIT, decode, decode_claims, decode_header, encode


@pytest.mark.both_databases
async def test_request_poll_and_redeem(oauth, alice, broker):
    pending_request = await oauth.create_approval(scope="openid")
    notice = decode_claims(pending_request["notice"])
    assert decode_header(pending_request["notice"])["typ"] == "notice+jwt"
    assert notice.keys() == {"iss", "txn", "approval_id", "state", "asker", "url", "exp"}
    assert (notice["state"], notice["asker"], pending_request["expires_in"]) == (
        "USER_CONSENT_REQUIRED",
        "payments",
        600,
    )
    assert_oauth_error(await oauth.poll(pending_request), "authorization_pending", "not answered")

    poll_task = asyncio.create_task(oauth.poll(pending_request, wait=30))
    await alice.approve(pending_request["url"])
    token_response = assert_success(await poll_task)
    assert decode_header(token_response["access_token"])["typ"] == "approval+jwt"
    assert (token_response["authorization_details"], decode_claims(token_response["id_token"])["sub"]) == (
        [PAYMENT],
        "corp|alice",
    )

    receipt = assert_success(await oauth.redeem(token_response["access_token"]))["receipt"]
    claims = decode_claims(receipt)
    assert (decode_header(receipt)["typ"], claims["jti"]) == ("receipt+jwt", notice["approval_id"])
    assert (claims["path"], claims["redeemed"]) == (["app", "travel", "booking", "payments"], PAYMENT)
    signed = {name: claims[name] for name in ("nonce", "approval_id", "sub", "txn", "path", "details")}
    challenge = json.loads(decode(claims["assertion"]["client_data_json"]))["challenge"]
    assert decode(challenge) == hashlib.sha256(rfc8785.dumps(signed)).digest()


@pytest.mark.both_databases
async def test_an_approval_is_redeemed_once_and_a_retry_gets_its_receipt(oauth, alice, advance_clock):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, chain=chain)
    receipt = assert_success(await oauth.redeem(token))["receipt"]
    second = assert_oauth_error(
        await oauth.redeem(token, key="key-2"), "already_redeemed", "another idempotency_key", 409
    )
    assert second["receipt"] == receipt
    assert_success(await oauth.revoke("app", chain["lease"]))
    advance_clock(7200)
    assert assert_success(await oauth.redeem(token)) == {"receipt": receipt}


async def test_mismatched_details_do_not_consume_the_approval(oauth, alice):
    token = await oauth.get_approval_token(alice)
    for change, reason in [
        ({"amount": "412.51"}, "amount"),
        ({"amount": "412.49"}, "amount"),
        ({"currency": "USD"}, "currency"),
        ({"payee": {"id": "other", "name": "Hotel Lisboa"}}, "payee.id"),
    ]:
        assert_oauth_error(await oauth.redeem(token, PAYMENT | change), "invalid_authorization_details", reason)
    assert_oauth_error(await oauth.redeem(token, key=OMIT), "invalid_request", "idempotency_key is missing")
    assert_success(await oauth.redeem(token, PAYMENT | {"amount": "412.5"}, key="key-2"))


async def test_only_the_requesting_agent_polls_and_redeems(oauth, alice):
    pending_request = await oauth.create_approval()
    await alice.approve(pending_request["url"])
    assert_oauth_error(await oauth.poll(pending_request, "booking"), "invalid_grant", "another agent's")
    token = assert_success(await oauth.poll(pending_request))["access_token"]
    stolen_key = oauth.build_proof("payments", "/redeem")
    assert_oauth_error(
        await oauth.redeem(token, agent="mallory", proof=stolen_key), "invalid_grant", "this agent asked for"
    )
    other_key = oauth.build_proof("payments", "/redeem", key=ECKey.generate_key())
    assert_oauth_error(await oauth.redeem(token, proof=other_key), "invalid_grant", "another key")
    assert_oauth_error(await oauth.redeem(token, proof=OMIT), "invalid_dpop_proof", "exactly one")
    assert_success(await oauth.redeem(token))


async def test_replayed_proof_does_not_consume_the_approval(oauth, alice):
    first, second = await oauth.get_approval_token(alice), await oauth.get_approval_token(alice)
    proof = oauth.build_proof("payments", "/redeem")
    assert_success(await oauth.redeem(first, proof=proof))
    assert_oauth_error(await oauth.redeem(second, proof=proof), "invalid_dpop_proof", "used before")
    assert_success(await oauth.redeem(second, key="key-2"))


async def test_approval_token_is_not_interchangeable_with_other_jwts(oauth, alice):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, chain=chain)
    for other in (chain["payments"], (await oauth.create_approval())["notice"]):
        assert_oauth_error(await oauth.redeem(other), "invalid_grant", "typ approval+jwt")
    assert_oauth_error(await oauth.take_lease("payments", token), "invalid_request", "typ at+jwt")
    assert_oauth_error(await oauth.request_approval(token), "invalid_request", "typ at+jwt")


@pytest.mark.both_databases
async def test_an_auth_req_id_yields_one_token(oauth, alice):
    pending_request = await oauth.create_approval()
    await alice.approve(pending_request["url"])
    responses = await asyncio.gather(*(oauth.poll(pending_request) for _ in range(20)))
    assert Counter(response.json().get("error") for response in responses) == {None: 1, "invalid_grant": 19}


@pytest.mark.both_databases
async def test_a_request_key_finds_the_same_approval_in_any_state(oauth, alice):
    chain = await oauth.create_chain()
    first, *others = await asyncio.gather(*(oauth.create_approval(chain=chain, request_key="k") for _ in range(5)))
    assert await alice.inbox() == [first["url"]]
    assert len({pending_request["auth_req_id"] for pending_request in (first, *others)}) == 5
    changed = await oauth.request_approval(chain["payments"], PAYMENT | {"amount": "1.00"}, request_key="k")
    assert_oauth_error(changed, "invalid_request", "other details")

    await alice.approve(first["url"])
    receipt = assert_success(await oauth.redeem(assert_success(await oauth.poll(first))["access_token"]))["receipt"]
    repeated = await oauth.create_approval(chain=chain, request_key="k")
    assert (repeated["url"], repeated["approval_state"]) == (first["url"], "redeemed")
    assert (
        assert_success(await oauth.redeem(assert_success(await oauth.poll(repeated))["access_token"]))["receipt"]
        == receipt
    )
    assert (await oauth.create_approval(request_key="k"))["url"] != first["url"]


@pytest.mark.both_databases
async def test_denial_and_cancellation_end_a_long_poll(oauth, alice):
    denied, cancelled = await oauth.create_approval(), await oauth.create_approval()
    polls = [asyncio.create_task(oauth.poll(pending_request, wait=30)) for pending_request in (denied, cancelled)]
    await alice.deny(denied["url"])
    assert_success(await oauth.revoke("payments", cancelled["auth_req_id"]))
    assert_oauth_error(await polls[0], "access_denied", "denied")
    assert_oauth_error(await polls[1], "invalid_grant", "cancelled")
    assert await alice.inbox() == []


async def test_cancelling_after_approval_stops_the_redemption(oauth, alice):
    pending_request = await oauth.create_approval()
    await alice.approve(pending_request["url"])
    token = assert_success(await oauth.poll(pending_request))["access_token"]
    assert_success(await oauth.revoke("payments", pending_request["auth_req_id"]))
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "cancelled")


async def test_long_poll_ends_at_its_timeout_or_at_expiry(oauth):
    long_lived, expiring = await oauth.create_approval(), await oauth.create_approval(requested_expiry="1")
    pending, expired = await asyncio.gather(oauth.poll(long_lived, wait=1), oauth.poll(expiring, wait=30))
    assert_oauth_error(pending, "authorization_pending", "not answered")
    assert_oauth_error(expired, "expired_token", "expired")


async def test_an_approval_and_its_token_expire(oauth, alice, advance_clock):
    uncollected = await oauth.create_approval(requested_expiry="99999")
    await alice.approve(uncollected["url"])
    token = await oauth.get_approval_token(alice)
    advance_clock(121)
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "token expired")
    advance_clock(480)
    assert_oauth_error(await oauth.poll(uncollected), "expired_token", "expired")


@pytest.mark.broker(agents={"booking": {"may_ask": {"payment": CHARGE}}})
async def test_request_requires_permission_scope_and_an_unexpired_own_token(oauth, advance_clock):
    chain = await oauth.create_chain()
    assert_oauth_error(
        await oauth.request_approval(chain["travel"], agent="travel"), "unauthorized_client", "agents.travel.may_ask"
    )
    downscoped_hop = assert_success(await oauth.exchange("travel", chain["travel"], "booking", scope=BOOK))[
        "access_token"
    ]
    assert_oauth_error(await oauth.request_approval(downscoped_hop, agent="booking"), "invalid_scope", CHARGE)
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], agent="mallory"),
        "invalid_request",
        "addressed to another agent",
    )
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], login_hint="corp|bob"), "invalid_request", "only hint"
    )
    lease = assert_success(await oauth.take_lease("payments", chain["payments"]))["access_token"]
    advance_clock(121)
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "expired_login_hint_token", "expired")
    assert_success(await oauth.request_approval(lease))


async def test_invalid_requests_never_reach_the_inbox(oauth, alice):
    token = (await oauth.create_chain())["payments"]
    for change, reason in [
        ({"type": "constructor"}, "type is one of"),
        ({"type": "__class__"}, "type is one of"),
        ({"type": []}, "type is one of"),
        ({"extra": 1}, "unknown field 'extra'"),
        *(
            ({"amount": amount}, "positive decimal")
            for amount in ("-1", "NaN", "1e3", "1,00", " 1", "1\n", "٤", "9" * 15)
        ),
        ({"amount": 412.5}, "not float"),
        ({"amount": "0.00"}, "more than zero"),
        ({"amount": "1.001"}, "EUR has 2"),
        ({"amount": "1.5", "currency": "JPY"}, "JPY has 0"),
        ({"currency": "eur"}, "ISO 4217"),
        ({"payee": "Hotel"}, "payee must be an object"),
        ({"payee": {"name": "Hotel"}}, "lacks id"),
        ({"payee": {"id": "РТ50", "name": "Hotel"}}, "ASCII"),
        ({"payee": {"id": "1", "name": "Hotel\u202e"}}, "U+202E"),
        ({"description": "a\x00"}, "U+0000"),
        ({"description": "\ud800"}, "U+D800"),
        ({"description": "x" * 301}, "300 characters"),
    ]:
        assert_oauth_error(
            await oauth.request_approval(token, PAYMENT | change), "invalid_authorization_details", reason
        )
    for text, reason in [
        ("{", "not JSON"),
        (json.dumps(PAYMENT), "array of one"),
        (json.dumps([PAYMENT, PAYMENT]), "array of one"),
        ("[" * 15_000, "nested too deeply"),
        (json.dumps([PAYMENT]).replace('"amount"', '"amount": "1", "amount"'), "repeats a field"),
    ]:
        assert_oauth_error(
            await oauth.request_approval(token, authorization_details=text), "invalid_authorization_details", reason
        )
    for message, reason in [("x" * 5000, "100 characters"), ("a\nb", "U+000A"), ("a\u202eb", "U+202E")]:
        assert_oauth_error(
            await oauth.request_approval(token, binding_message=message), "invalid_binding_message", reason
        )
    for seconds in ("0", "-1", "soon"):
        assert_oauth_error(
            await oauth.request_approval(token, requested_expiry=seconds), "invalid_request", "requested_expiry"
        )
    assert await alice.inbox() == []


@pytest.mark.broker(agents={"travel": {"may_call": {"booking": [CHARGE], "mallory": [CHARGE]}}})
async def test_a_request_key_does_not_carry_an_approval_to_another_path(oauth):
    chain = await oauth.create_chain()
    await oauth.create_approval(chain=chain, request_key="order-1")
    fork = assert_success(await oauth.exchange("travel", chain["travel"], "mallory"))["access_token"]
    hop = assert_success(await oauth.exchange("mallory", fork, "payments"))["access_token"]
    error = assert_oauth_error(
        await oauth.request_approval(hop, request_key="order-1"), "invalid_request", "another path"
    )
    assert "earlier_details" not in error


@pytest.mark.both_databases
@pytest.mark.broker(approval_seconds=30)
@pytest.mark.parametrize("amount", ["412.50", "1.00"], ids=["same details", "other details"])
async def test_expiry_reported_for_a_request_key_is_final_whatever_the_clock(oauth, alice, advance_clock, amount):
    chain = await oauth.create_chain()
    token = await oauth.get_approval_token(alice, chain=chain, request_key="order-1")
    advance_clock(31)
    response = (
        await oauth.request_approval(chain["payments"], PAYMENT | {"amount": amount}, request_key="order-1")
    ).json()
    assert response["approval_state" if amount == PAYMENT["amount"] else "earlier_state"] == "expired"
    advance_clock(-31)
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "The approval is expired")


async def test_revoking_any_hop_that_requested_an_approval_cancels_it(oauth):
    chain = await oauth.create_chain()
    await oauth.create_approval(chain=chain, request_key="order-1")
    hop = assert_success(await oauth.exchange("booking", chain["booking"], "payments"))["access_token"]
    repeated = assert_success(await oauth.request_approval(hop, request_key="order-1"))
    assert_success(await oauth.revoke("booking", hop))
    assert_oauth_error(await oauth.poll(repeated), "invalid_grant", "revoked")


async def test_the_passkey_signs_the_binding_message_too(oauth, alice):
    token = await oauth.get_approval_token(alice, binding_message="Order 7")
    receipt = decode_claims(assert_success(await oauth.redeem(token))["receipt"])
    assert receipt["binding_message"] == "Order 7"
    assert receipt["nonce"].endswith("." + encode(hashlib.sha256(b"Order 7").digest()))


@pytest.mark.both_databases
async def test_removing_a_passkey_cancels_what_it_approved(oauth, alice):
    token, lost_passkey = await oauth.get_approval_token(alice), alice.passkey
    await alice.add_passkey(SoftwarePasskey())
    await alice.remove_passkey(lost_passkey)
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "cancelled")
