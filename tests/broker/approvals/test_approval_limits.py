"""The approval types, denials, and the limits on approval requests."""

import pytest

from hopseal.wire.jose import MAX_TOKEN_LENGTH
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import CHARGE, MAY_REQUEST_ALL_TYPES, PAYMENT
from tests.support.signing import decode_claims

pytestmark = pytest.mark.broker(agents={"payments": MAY_REQUEST_ALL_TYPES, "booking": {"may_ask": {"payment": CHARGE}}})

ACTION = {"type": "action", "name": "Delete a file", "params": {"path": "/notes.txt", "reason": ""}}
SCOPE = {"type": "scope", "scope": "mail:send"}
UP_TO = PAYMENT | {"up_to": True}


@pytest.mark.parametrize(
    ("requested", "mismatched", "actual"),
    [
        (ACTION, ACTION | {"params": {"path": "/"}}, ACTION),
        (SCOPE, SCOPE | {"scope": "mail:send trips:book"}, SCOPE),
        (UP_TO, PAYMENT | {"amount": "412.51"}, PAYMENT | {"amount": "12.00"}),
        (PAYMENT, UP_TO | {"amount": "12.00"}, PAYMENT),
        (ACTION, PAYMENT, ACTION),
    ],
)
async def test_each_type_is_redeemed_once_with_the_approved_details(oauth, alice, requested, mismatched, actual):
    token = await oauth.get_approval_token(alice, requested)
    assert_oauth_error(await oauth.redeem(token, mismatched), "invalid_authorization_details", "not what was approved")
    receipt = decode_claims(assert_success(await oauth.redeem(token, actual))["receipt"])
    assert (receipt["details"], receipt["redeemed"]) == (requested, actual)
    assert_oauth_error(await oauth.redeem(token, actual, key="key-2"), "already_redeemed", "another", 409)


@pytest.mark.parametrize(
    ("details", "reason"),
    [
        (ACTION | {"params": {"a": {"nested": "b"}}}, "a value in params must be text"),
        (ACTION | {"params": {"a": "\u202eb"}}, "U+202E"),
        (ACTION | {"params": {"a\n": "b"}}, "U+000A"),
        (ACTION | {"params": dict.fromkeys("abcde", "x" * 1000)}, "4096 bytes"),
        (ACTION | {"name": "Hi\U000e0100"}, "U+E0100"),
        (ACTION | {"name": "é\ufe00\ufe01\ufe02"}, "U+FE02"),
        (ACTION | {"name": "\u3164"}, "U+3164"),
        (ACTION | {"params": []}, "params must be an object"),
        (SCOPE | {"scope": "root"}, "not under [scopes]"),
        (PAYMENT | {"up_to": "yes"}, "true or false"),
        ({"type": "budget", "amount": "1", "currency": "EUR"}, "type is one of"),
    ],
)
async def test_invalid_details_are_rejected(oauth, details, reason):
    assert_oauth_error(
        await oauth.request_approval((await oauth.create_chain())["payments"], details),
        "invalid_authorization_details",
        reason,
    )


async def test_receipt_for_the_largest_details_fits_the_token_limit(oauth, alice):
    details = ACTION | {"params": {"a": "😀" * 1000}}
    receipt = assert_success(await oauth.redeem(await oauth.get_approval_token(alice, details), details))["receipt"]
    assert len(receipt) < MAX_TOKEN_LENGTH / 2


async def test_denied_request_cannot_be_repeated_in_its_chain(oauth, alice):
    chain = await oauth.create_chain()
    await alice.deny((await oauth.create_approval(chain=chain))["url"])
    reworded = UP_TO | {"amount": "412.5", "description": "Please", "payee": PAYMENT["payee"] | {"name": "Other"}}
    assert_oauth_error(await oauth.request_approval(chain["payments"], reworded), "access_denied", "denied this before")
    assert_oauth_error(
        await oauth.request_approval(chain["booking"], agent="booking"), "access_denied", "denied this before"
    )
    assert await alice.inbox() == []
    await oauth.create_approval()


@pytest.mark.both_databases
async def test_default_limits_are_five_pending_and_thirty_per_hour(oauth, provider, advance_clock):
    chain = await oauth.create_chain()
    requested = [await oauth.create_approval(chain=chain, request_key=f"{index}") for index in range(5)]
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "slow_down", "5 approvals pending", 429)
    await oauth.create_approval(chain=chain, request_key="0")
    assert_success(await oauth.revoke("payments", requested[0]["auth_req_id"]))
    await oauth.create_approval(chain=chain)
    for _ in range(24):
        await oauth.create_approval()
    chain = await oauth.create_chain()
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "slow_down", "30 times", 429)
    assert_success(await oauth.request_approval(chain["booking"], agent="booking"))
    await oauth.create_approval(chain=await oauth.create_chain(provider.issue_token("bob")))
    advance_clock(3601)
    await oauth.create_approval()


@pytest.mark.parametrize(
    ("denied", "repeated"),
    [(ACTION, ACTION | {"name": "delete  a FILE "}), (SCOPE, SCOPE | {"scope": f"mail:send {CHARGE}"})],
)
async def test_denial_blocks_equivalent_requests(oauth, alice, denied, repeated):
    chain = await oauth.create_chain()
    await alice.deny((await oauth.create_approval(denied, chain=chain))["url"])
    assert_oauth_error(await oauth.request_approval(chain["payments"], repeated), "access_denied", "denied this before")


async def test_zero_width_joiners_are_accepted(oauth):
    await oauth.create_approval(ACTION | {"name": "می\u200cخواهم ❤\ufe0f\u200d🔥"})


@pytest.mark.both_databases
@pytest.mark.broker(max_asks_per_hour=3)
async def test_only_approved_requests_are_exempt_from_the_hourly_limit(oauth, alice):
    await alice.deny((await oauth.create_approval())["url"])
    assert_success(await oauth.revoke("payments", (await oauth.create_approval())["auth_req_id"]))
    assert_success(await oauth.redeem(await oauth.get_approval_token(alice)))
    await oauth.get_approval_token(alice)
    await oauth.create_approval()
    assert_oauth_error(
        await oauth.request_approval((await oauth.create_chain())["payments"]), "slow_down", "3 times", 429
    )
