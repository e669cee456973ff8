"""The `private_input` approval type: values that a user enters for one agent."""

import copy
import json

import pytest

import hopseal
from hopseal_broker.testing.person import PageRequestRejected
from tests.broker.store.test_store import run_sql
from tests.support.oauth_client import assert_oauth_error, assert_success

PASSPORT = {"type": "private_input", "fields": [{"name": "passport", "label": "Passport number"}]}


@pytest.mark.both_databases
async def test_input_is_released_at_redemption_and_erased_when_the_token_expires(
    oauth, broker, alice, advance_clock, purge_expired_rows
):
    request = await oauth.create_approval(PASSPORT)
    with pytest.raises(PageRequestRejected, match="Fill in every field"):
        await alice.approve(request["url"], passport=" ")
    await alice.approve(request["url"], passport="X1234567")
    token = assert_success(await oauth.poll(request))["access_token"]
    first, retry = [assert_success(await oauth.redeem(token, PASSPORT)) for _ in range(2)]
    assert first["secrets"] == retry["secrets"] == {"passport": "X1234567"}
    assert "secrets" not in assert_oauth_error(
        await oauth.redeem(token, PASSPORT, key="key-2"), "already_redeemed", "another", 409
    )
    advance_clock(121)
    assert assert_success(await oauth.redeem(token, PASSPORT)) == {"receipt": first["receipt"]}
    await purge_expired_rows()
    assert run_sql(broker, "SELECT * FROM secrets") == []


async def test_cancelling_an_approval_erases_its_input(oauth, broker, alice, purge_expired_rows):
    request = await oauth.create_approval(PASSPORT)
    await alice.approve(request["url"], passport="X1234567")
    assert_success(await oauth.revoke("payments", request["auth_req_id"]))
    await purge_expired_rows()
    assert run_sql(broker, "SELECT * FROM secrets") == []


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ([], "1 to 10"),
        ([{"name": "a", "label": "Your Pass word"}], "no agent may ask for a password"),
        ([{"name": "a b", "label": "A"}], "letters, digits"),
        ([{"name": ["a"], "label": "A"}], "name of its own"),
        ([{"name": "a", "label": "A"}] * 2, "name of its own"),
        ([{"name": "a"}], "lacks label"),
    ],
)
async def test_invalid_fields_are_rejected(oauth, fields, reason):
    hop = (await oauth.create_chain())["payments"]
    assert_oauth_error(
        await oauth.request_approval(hop, PASSPORT | {"fields": fields}), "invalid_authorization_details", reason
    )


def test_secret_is_redacted_and_not_serializable():
    secret = hopseal.Secret("X1234567")
    assert (f"{secret} {[secret]!r}", secret.reveal()) == ("<Secret> [<Secret>]", "X1234567")
    for leak in (json.dumps, copy.deepcopy, vars):
        with pytest.raises(TypeError):
            leak(secret)
