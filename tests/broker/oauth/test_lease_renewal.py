"""Renewing a lease while an approval below its source hop needs it."""

import json
import time

import pytest
from sqlmodel import col, select

from hopseal_broker.store.models import TokenRecord
from tests.support.oauth_client import TOKEN_TYPE_PREFIX, assert_oauth_error, assert_success
from tests.support.processes import run_broker_command
from tests.support.sample_config import CHARGE, PAYMENT
from tests.support.signing import OMIT, decode_claims

HOUR, DAY = 3600, 86400
pytestmark = pytest.mark.broker(chain_seconds=DAY, approval_seconds=DAY)
both_databases = pytest.mark.both_databases


async def take_lease(oauth, agent, hop):
    return assert_success(await oauth.take_lease(agent, hop))["access_token"]


async def renew_lease(oauth, agent, lease, **form):
    types = dict.fromkeys(("subject_token_type", "requested_token_type"), TOKEN_TYPE_PREFIX + "refresh_token")
    return await oauth.exchange(agent, lease, OMIT, **types | form)


async def assert_not_renewable(oauth, agent, lease, description="no approval below"):
    assert (
        assert_oauth_error(await renew_lease(oauth, agent, lease), "invalid_request", description)["reason"]
        == "not_renewable"
    )


@both_databases
@pytest.mark.parametrize("elapsed", [1800, 20 * HOUR], ids=["current", "expired"])
async def test_intermediary_renews_a_lease_taken_after_it_called(oauth, advance_clock, elapsed):
    chain = await oauth.create_chain()
    await oauth.create_approval(chain=chain)
    lease = await take_lease(oauth, "booking", chain["booking"])
    advance_clock(elapsed)
    response = assert_success(await renew_lease(oauth, "booking", lease))
    assert (response["expires_in"], response["issued_token_type"]) == (HOUR, TOKEN_TYPE_PREFIX + "refresh_token")
    renewed = decode_claims(response["access_token"])
    assert renewed == decode_claims(lease) | {"iat": renewed["iat"], "exp": renewed["iat"] + HOUR}
    advance_clock(HOUR - 60)
    assert_success(await oauth.refresh("booking", response["access_token"], "payments"))
    assert_oauth_error(await oauth.refresh("booking", lease, "payments"), "invalid_grant", "expired")


@both_databases
async def test_approval_elsewhere_in_the_chain_does_not_allow_renewal(oauth):
    chain = await oauth.create_chain()
    sibling_hop = assert_success(await oauth.exchange("travel", chain["travel"], "booking"))["access_token"]
    lease = await take_lease(oauth, "booking", sibling_hop)
    await assert_not_renewable(oauth, "booking", lease)
    await oauth.create_approval(chain=chain)
    await assert_not_renewable(oauth, "booking", lease)


@both_databases
@pytest.mark.parametrize("outcome", ["redeemed", "denied", "expired"])
async def test_renewal_ends_an_hour_after_the_approval_closes(oauth, alice, advance_clock, outcome):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "payments", chain["payments"])
    approval = await oauth.create_approval(chain=chain, requested_expiry=2 * HOUR if outcome == "expired" else OMIT)
    advance_clock(2 * HOUR)
    await alice.sign_in()
    if outcome == "redeemed":
        await alice.approve(approval["url"])
        assert_success(await oauth.redeem(assert_success(await oauth.poll(approval))["access_token"]))
    elif outcome == "denied":
        await alice.deny(approval["url"])
    closed_by = time.time()
    advance_clock(HOUR - 60)
    renewed = assert_success(await renew_lease(oauth, "payments", lease))["access_token"]
    assert time.time() < decode_claims(renewed)["exp"] <= closed_by + HOUR
    advance_clock(61)
    await assert_not_renewable(oauth, "payments", renewed)


async def test_withdrawn_approval_does_not_allow_renewal(oauth):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "payments", chain["payments"])
    assert_success(await oauth.revoke("payments", (await oauth.create_approval(chain=chain))["auth_req_id"]))
    await assert_not_renewable(oauth, "payments", lease)


async def test_renewal_never_passes_the_end_of_the_chain(oauth, advance_clock):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "payments", chain["payments"])
    await oauth.create_approval(chain=chain)
    advance_clock(DAY - 60)
    renewed = assert_success(await renew_lease(oauth, "payments", lease))["access_token"]
    assert decode_claims(renewed)["exp"] == decode_claims(lease)["txn_exp"]
    advance_clock(61)
    await assert_not_renewable(oauth, "payments", renewed, "chain has ended")


@both_databases
@pytest.mark.parametrize("target", ["original", "renewed", "source hop", "chain"])
async def test_revocation_reaches_every_copy(oauth, advance_clock, target):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "booking", chain["booking"])
    await oauth.create_approval(chain=chain)
    advance_clock(60)
    renewed = assert_success(await renew_lease(oauth, "booking", lease))["access_token"]
    revocations = {
        "original": ("booking", lease),
        "renewed": ("booking", renewed),
        "source hop": ("travel", chain["booking"]),
        "chain": ("app", chain["lease"]),
    }
    assert_success(await oauth.revoke(*revocations[target]))
    for copy in (lease, renewed):
        assert_oauth_error(await oauth.refresh("booking", copy, "payments"), "invalid_grant", "revoked")
        assert_oauth_error(await renew_lease(oauth, "booking", copy), "invalid_request", "revoked")


@both_databases
async def test_lower_lease_renews_first_and_stays_within_the_records_above(oauth, broker, advance_clock):
    chain = await oauth.create_chain()
    upper = await take_lease(oauth, "booking", chain["booking"])
    hop = assert_success(await oauth.refresh("booking", upper, "payments"))["access_token"]
    lower = await take_lease(oauth, "payments", hop)
    assert_success(await oauth.request_approval(lower))
    advance_clock(5 * HOUR)
    expires_at = decode_claims(assert_success(await renew_lease(oauth, "payments", lower))["access_token"])["exp"]

    records = select(TokenRecord.id, TokenRecord.horizon).where(col(TokenRecord.expires_at) == expires_at)
    extended = await broker.broker.store.read(lambda connection: dict(connection.execute(records).all()))
    assert extended == {decode_claims(upper)["jti"]: expires_at, decode_claims(lower)["jti"]: expires_at}
    assert_oauth_error(await oauth.refresh("booking", upper, "payments"), "invalid_grant", "expired")


async def test_lease_taken_below_a_renewed_lease_gets_its_new_expiry(oauth, advance_clock):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "booking", chain["booking"])
    await oauth.create_approval(chain=chain)
    advance_clock(5 * HOUR)
    renewed = assert_success(await renew_lease(oauth, "booking", lease))["access_token"]
    advance_clock(600)
    hop = assert_success(await oauth.refresh("booking", renewed, "payments"))["access_token"]
    assert decode_claims(await take_lease(oauth, "payments", hop))["exp"] == decode_claims(renewed)["exp"]


async def test_invalid_renewal_is_rejected(oauth, broker, provider, advance_clock):
    chain = await oauth.create_chain()
    lease = await take_lease(oauth, "booking", chain["booking"])
    await oauth.create_approval(chain=chain)
    assert_oauth_error(await renew_lease(oauth, "mallory", lease), "invalid_request", "another agent's lease")
    for token in (chain["booking"], provider.issue_token()):
        assert_oauth_error(await renew_lease(oauth, "booking", token), "invalid_request", "typ lease+jwt")
    for form, error, expected_message in (
        ({"requested_token_type": OMIT}, "invalid_request", "requested_token_type must be the same"),
        ({"audience": "payments"}, "invalid_target", "no target"),
        ({"scope": CHARGE}, "invalid_scope", "keeps its source's scope"),
        ({"authorization_details": json.dumps([PAYMENT])}, "invalid_authorization_details", "backchannel"),
    ):
        assert_oauth_error(await renew_lease(oauth, "booking", lease, **form), error, expected_message)
    advance_clock(121)
    assert_oauth_error(await oauth.take_lease("booking", chain["booking"]), "invalid_request", "expired")
    await run_broker_command(broker, "agent", "disable", "booking")
    assert_oauth_error(await renew_lease(oauth, "booking", lease), "invalid_client", "disabled", 401)
