"""Tokens and approvals issued under an earlier config are limited by the current config."""

import pytest
import tomlkit

from hopseal_broker.testing.person import PageRequestRejected
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK, CHARGE

pytestmark = pytest.mark.broker(
    agents={
        "booking": {"may_call": {"payments": [CHARGE], "mallory": [CHARGE]}},
        "payments": {"may_call": {"mallory": [CHARGE]}},
    }
)


async def restart_with_config(broker, changes):
    """Restarts the broker with each dotted key set to its value, or removed if that is None."""
    document = tomlkit.parse(broker.config_file.read_text()).unwrap()
    for key, value in changes.items():
        *parents, name = key.split(".")
        table = document
        for parent in parents:
            table = table[parent]
        if value is None:
            del table[name]
        else:
            table[name] = value
    async with broker.stopped():
        broker.config_file.write_text(tomlkit.dumps(document))


@pytest.mark.parametrize(
    ("changes", "missing_key"),
    [
        ({"agents.app": None}, "agents.app"),
        ({"agents.travel": None, "agents.app.may_call": None}, "agents.app.may_call.travel"),
        ({"agents.travel.may_call": None}, "agents.travel.may_call.booking"),
        ({"providers": None, "agents.app.starts_from": None}, "providers.corp"),
        ({"agents.app.starts_from": None, "agents.app.redirect_uris": None}, "agents.app.starts_from.corp"),
    ],
)
async def test_removed_path_gets_no_hop_lease_request_or_redemption(broker, oauth, alice, changes, missing_key):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("payments", chain["payments"]))["access_token"]
    redeemed, approved = [await oauth.get_approval_token(alice, chain=chain) for _ in range(2)]
    receipt, pending = assert_success(await oauth.redeem(redeemed))["receipt"], await oauth.create_approval(chain=chain)
    await restart_with_config(broker, changes)

    for response, error in (
        (await oauth.exchange("payments", chain["payments"], "mallory"), "invalid_request"),
        (await oauth.take_lease("payments", chain["payments"]), "invalid_request"),
        (await oauth.refresh("payments", lease, "mallory"), "invalid_grant"),
        (await oauth.request_approval(chain["payments"]), "invalid_request"),
        (await oauth.request_approval(lease), "invalid_request"),
        (await oauth.poll(pending), "invalid_grant"),
        (await oauth.redeem(approved), "invalid_grant"),
    ):
        assert assert_oauth_error(response, error, f"no longer has {missing_key},")["reason"] == "revoked"
    for token in (chain["payments"], lease, approved):
        assert await oauth.introspect("payments", token) == {"active": False}
    assert assert_success(await oauth.redeem(redeemed))["receipt"] == receipt
    assert assert_success(await oauth.call("payments", "/receipts", token=lease, revoke="true"))["receipts"] == []


async def test_scope_that_is_removed_upstream_is_dropped_below(broker, oauth, alice):
    chain = await oauth.create_chain()
    approved = await oauth.get_approval_token(alice, chain=chain)
    await restart_with_config(broker, {"agents.app.may_call.travel": [BOOK]})
    assert assert_success(await oauth.exchange("travel", chain["travel"], "booking"))["scope"] == BOOK
    assert (await oauth.introspect("booking", chain["booking"]))["scope"] == BOOK
    assert_oauth_error(
        await oauth.exchange("booking", chain["booking"], "payments"), "invalid_scope", "none of the scopes"
    )
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_scope", f"takes the scope {CHARGE}")
    assert_oauth_error(await oauth.redeem(approved), "invalid_grant", f"takes the scope {CHARGE}")


@pytest.mark.parametrize(
    ("may_ask", "expected_message"), [(None, "payments may not ask"), ({"payment": BOOK}, f"takes the scope {BOOK}")]
)
async def test_approval_is_redeemed_only_while_may_ask_allows_it(broker, oauth, alice, may_ask, expected_message):
    approved = await oauth.get_approval_token(alice)
    await restart_with_config(broker, {"agents.payments.may_ask": may_ask})
    assert_oauth_error(await oauth.redeem(approved), "invalid_grant", expected_message)


@pytest.mark.broker(agents={"app": {"acts_alone": True}})
async def test_agents_own_chain_ends_with_acts_alone(broker, oauth):
    hop = assert_success(await oauth.call("app", "/token", grant_type="client_credentials", audience="travel"))[
        "access_token"
    ]
    await restart_with_config(broker, {"agents.app.acts_alone": None})
    assert_oauth_error(await oauth.exchange("travel", hop, "booking"), "invalid_request", "agents.app.acts_alone")


async def test_code_of_a_removed_providers_user_starts_no_chain(broker, oauth, alice):
    redirect = await alice.allow(oauth.build_authorize_url())
    await restart_with_config(broker, {"providers": None, "agents.app.starts_from": None})
    assert_oauth_error(await oauth.exchange_code(redirect), "invalid_grant", "providers.corp")


async def test_unrelated_change_leaves_a_chain_working(broker, oauth, alice):
    chain = await oauth.create_chain()
    await restart_with_config(broker, {"agents.booking.may_call.mallory": None})
    assert assert_success(await oauth.redeem(await oauth.get_approval_token(alice, chain=chain)))["receipt"]


@pytest.mark.parametrize("removed_key", ["starts_from", "redirect_uris"])
async def test_removing_one_start_grant_stops_only_its_chains(broker, oauth, alice, removed_key):
    started = {
        "starts_from": assert_success(await oauth.start()),
        "redirect_uris": assert_success(await oauth.exchange_code(await alice.allow(oauth.build_authorize_url()))),
    }
    hop = assert_success(await oauth.refresh("app", started[removed_key]["refresh_token"], "travel"))["access_token"]
    for caller, callee in (("travel", "booking"), ("booking", "payments")):
        hop = assert_success(await oauth.exchange(caller, hop, callee))["access_token"]
    approved = await oauth.get_approval_token(alice, chain={"payments": hop})
    await restart_with_config(broker, {f"agents.app.{removed_key}": None})

    expected_message = f"no longer has agents.app.{removed_key}"
    assert_oauth_error(
        await oauth.refresh("app", started.pop(removed_key)["refresh_token"], "travel"),
        "invalid_grant",
        expected_message,
    )
    assert_oauth_error(await oauth.exchange("payments", hop, "mallory"), "invalid_request", expected_message)
    assert_oauth_error(await oauth.take_lease("payments", hop), "invalid_request", expected_message)
    assert_oauth_error(await oauth.request_approval(hop), "invalid_request", expected_message)
    assert_oauth_error(await oauth.redeem(approved), "invalid_grant", expected_message)
    (unaffected,) = started.values()
    assert assert_success(await oauth.refresh("app", unaffected["refresh_token"], "travel"))["access_token"]


async def test_request_on_a_removed_path_is_neither_approved_nor_collected(broker, oauth, alice):
    chain = await oauth.create_chain()
    pending, approved = [await oauth.create_approval(chain=chain) for _ in range(2)]
    await alice.approve(approved["url"])
    await restart_with_config(broker, {"agents.travel.may_call": None})
    with pytest.raises(PageRequestRejected, match="no longer allowed"):
        await alice.approve(pending["url"])
    assert_oauth_error(await oauth.poll(approved), "invalid_grant", "agents.travel.may_call.booking")
