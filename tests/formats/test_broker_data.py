"""The current broker uses everything that a format 1 database holds."""

import base64
import json

import http_ece
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import hopseal
from hopseal_broker.testing import Person
from tests.formats.support import PAYMENT, build_token_endpoint, read_json, serve_at
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command, run_cli
from tests.support.signing import decode_claims

pytestmark = pytest.mark.both_databases


async def redeem_approval(oauth, approval):
    token = assert_success(await oauth.poll(approval))["access_token"]
    return assert_success(await oauth.redeem(token, approval["details"]))


async def test_the_live_chain_issues_hops_signed_with_the_stored_key(oauth, state, fixture_directory):
    chain = state["live_chain"]
    keys = KeySet.import_key_set(read_json(fixture_directory / "receipt-jwks.json"))
    for response in (
        await oauth.exchange("travel", chain["travel_hop"], "payments"),
        await oauth.refresh("travel", chain["travel_lease"], "payments"),
        await oauth.refresh("app", chain["app_lease"], "payments"),
    ):
        claims = jwt.decode(assert_success(response)["access_token"], keys, ["ES256"]).claims
        assert (claims["sub"], claims["txn"]) == ("local|alice", chain["id"])


async def test_the_revoked_chain_stays_revoked(oauth, state):
    chain = state["revoked_chain"]
    assert_oauth_error(await oauth.refresh("app", chain["app_lease"], "travel"), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.refresh("travel", chain["travel_lease"], "payments"), "invalid_grant", "revoked")
    assert decode_claims(chain["payments_hop"])["jti"] in json.dumps(await oauth.read_feed("payments"))


async def test_a_used_assertion_and_a_used_proof_stay_used(oauth, state):
    lease = state["live_chain"]["app_lease"]
    response = await oauth.refresh("app", lease, "travel", client_assertion=state["used_assertion"])
    assert_oauth_error(response, "invalid_client", "used before", 401)
    assert_oauth_error(
        await oauth.refresh("app", lease, "travel", proof=state["used_proof"]), "invalid_dpop_proof", "used before"
    )


async def test_the_passkey_approves_the_pending_approval_and_it_is_redeemed(oauth, alice, state):
    pending = state["approvals"]["pending"]
    assert_oauth_error(await oauth.poll(pending), "authorization_pending", "not answered")
    await alice.approve(pending["url"])
    assert decode_claims((await redeem_approval(oauth, pending))["receipt"])["redeemed"] == pending["details"]


async def test_approved_approvals_are_redeemed_with_their_secrets(oauth, state):
    approvals = state["approvals"]
    receipt = (await redeem_approval(oauth, approvals["approved"]))["receipt"]
    assert decode_claims(receipt)["redeemed"]["amount"] == "100.00"
    assert (await redeem_approval(oauth, approvals["private_input"]))["secrets"] == {"passport": "X1234567"}


async def test_the_redeemed_approval_rejects_a_second_redemption(oauth, state, fixture_directory):
    redeemed = state["approvals"]["redeemed"]
    receipt = (fixture_directory / "receipt.jwt").read_text().strip()
    second = await oauth.redeem(redeemed["token"], redeemed["details"], key="second-key")
    assert assert_oauth_error(second, "already_redeemed", "idempotency_key", 409)["receipt"] == receipt
    retry = await oauth.redeem(redeemed["token"], redeemed["details"], key="first-key")
    assert assert_success(retry)["receipt"] == receipt


async def test_the_denial_and_the_budget_still_limit_the_chain(oauth, state):
    hop = state["live_chain"]["payments_hop"]
    assert_oauth_error(
        await oauth.request_approval(hop, state["approvals"]["denied"]["details"]), "access_denied", "denied"
    )
    # The budget of 2000.00, less 412.50 redeemed, 100.00 approved and 200.00 pending.
    assert_oauth_error(
        await oauth.request_approval(hop, PAYMENT.with_exact_amount("1287.51").to_wire()),
        "invalid_authorization_details",
        "1287.50",
    )


async def test_the_connections_refresh_token_gets_an_access_token(oauth, alice, state):
    account = state["approvals"]["account"]
    async with serve_at("http://127.0.0.1:31404", build_token_endpoint("calendar-refresh-token")):
        await alice.approve(account["url"])
        assert (await redeem_approval(oauth, account))["secrets"]["access_token"] == "calendar-access-token"


async def test_the_queued_push_reaches_the_subscription_signed_with_the_vapid_key(deployment, receiver, state):
    subscription = state["push_subscription"]
    headers, body = await receiver.wait_for_request(subscription["path"])
    private_key = load_pem_private_key(subscription["private_key"].encode(), password=None)
    message = http_ece.decrypt(body, private_key=private_key, auth_secret=bytes.fromhex(subscription["auth_secret"]))
    assert json.loads(message)["url"] == state["approvals"]["pending"]["url"]
    point = base64.urlsafe_b64decode(state["vapid_public_key"] + "=")
    vapid_key = ECKey.import_key(ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point))
    token = headers["authorization"].removeprefix("vapid t=").partition(",")[0]
    assert jwt.decode(token, vapid_key, ["ES256"]).claims["sub"] == deployment.issuer


async def test_the_session_and_the_invite_work(deployment, state):
    async with Person(deployment.issuer) as alice, Person(deployment.issuer) as carol:
        alice.http.cookies["hopseal-sign-in"] = state["session_cookie"]
        assert state["approvals"]["pending"]["url"] in await alice.inbox()
        await carol.enrol(state["invite_url"])
        assert "carol" in (await carol.http.get("/account")).text


async def test_the_pushed_request_and_the_saved_login_start_chains(deployment, oauth, alice, app_agent, state):
    callback_url = await alice.allow(f"/authorize?client_id=app&request_uri={state['request_uri']}")
    assert (
        decode_claims(assert_success(await oauth.exchange_code(callback_url))["access_token"])["sub"] == "local|alice"
    )
    chain = await hopseal.Chain.finish_login(app_agent, state["login"]["saved"], state["login"]["callback_url"])
    assert chain.principal == "local|alice"


async def test_the_card_pin_accepts_only_the_pinned_card(deployment, saved_chain, state):
    url = deployment.url("travel")
    async with deployment.serve_agent("travel", description="Changed since the pin."):
        with pytest.raises(hopseal.DelegationFailed, match=r"pin.*description"):
            await saved_chain.send(url, "reply hello")
    card_route = Route("/.well-known/agent-card.json", JSONResponse(state["pinned_card"]))
    async with serve_at(url, Starlette(routes=[card_route])):
        assert "matches the last pin" in (await run_broker_command(deployment, "agent", "pin", "travel")).stdout


async def test_the_audit_log_lists_the_stored_events(deployment, state):
    events = [
        json.loads(line) for line in (await run_broker_command(deployment, "audit", "--json")).stdout.splitlines()
    ]
    assert {"asked", "approved", "denied", "redeemed"} <= {event["event"] for event in events}
    assert {event["action"] for event in events if event["event"] == "operator"} == {"user invite", "agent pin"}
    assert [event["chain_id"] for event in events if event["event"] == "refused"] == [state["revoked_chain"]["id"]]


def test_the_cli_verifies_the_receipt(fixture_directory):
    jwks_file = fixture_directory / "receipt-jwks.json"
    output = run_cli("receipt", "verify", fixture_directory / "receipt.jwt", "--jwks", jwks_file, "--json").stdout
    assert json.loads(output)["redeemed"] == PAYMENT.to_wire() | {"description": "Two nights"}
