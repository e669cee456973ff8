"""An operator's revocations take effect at once: revoking chains, disabling principals and resetting passkeys."""

import json
import time

import pytest

from hopseal_broker.testing.person import PageRequestRejected, Person
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command
from tests.support.sample_config import CHARGE
from tests.support.signing import decode_claims

pytestmark = pytest.mark.both_databases


async def test_a_revoked_chain_cannot_be_started_again_from_an_older_token(
    oauth, broker, provider, alice, advance_clock
):
    token = provider.issue_token()
    bob_chain = await oauth.create_chain(provider.issue_token("bob"))
    chain = await oauth.create_chain(token)
    approval = await oauth.create_approval(chain=chain)
    code = await alice.allow(oauth.build_authorize_url())
    await run_broker_command(broker, "chain", "revoke", decode_claims(chain["travel"])["txn"])
    assert_oauth_error(await oauth.poll(approval), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.start(token), "invalid_request", "Sign the user in again")
    assert_oauth_error(await oauth.exchange_code(code), "invalid_grant", "unknown")
    assert_success(await oauth.refresh("app", bob_chain["lease"], "travel"))
    advance_clock(2)
    assert_success(await oauth.start())

    assert "Chains revoked: 2." in (await run_broker_command(broker, "chain", "revoke", "--all")).stdout
    assert_oauth_error(await oauth.refresh("app", bob_chain["lease"], "travel"), "invalid_grant", "revoked")


async def test_disabling_a_user_revokes_their_authority_and_rejects_new_chains(
    oauth, broker, provider, alice, advance_clock
):
    chain = await oauth.create_chain()
    approval = await oauth.create_approval(chain=chain)
    await alice.approve(approval["url"])
    await run_broker_command(broker, "user", "disable", "corp|alice")
    advance_clock(2)
    async with broker.stopped():
        pass
    assert_oauth_error(await oauth.poll(approval), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.start(), "invalid_grant", "user is disabled")
    with pytest.raises(PageRequestRejected, match="signed_out"):
        await alice.inbox()
    with pytest.raises(PageRequestRejected, match="disabled"):
        await alice.sign_in()
    assert_success(await oauth.start(provider.issue_token("bob")))
    assert json.loads((await run_broker_command(broker, "user", "list", "--json")).stdout)[0]["state"] == "disabled"

    await run_broker_command(broker, "user", "enable", "corp|alice")
    await alice.sign_in()
    assert_success(await oauth.start())
    assert_oauth_error(await oauth.refresh("app", chain["lease"], "travel"), "invalid_grant", "revoked")


@pytest.mark.broker(agents={"travel": {"may_call": {"booking": [CHARGE], "mallory": [CHARGE]}}})
async def test_disabling_an_agent_revokes_only_the_hops_through_it(oauth, broker):
    chain = await oauth.create_chain()
    mallory_hop = assert_success(await oauth.exchange("travel", chain["travel"], "mallory"))["access_token"]
    downstream_hop = assert_success(await oauth.exchange("mallory", mallory_hop, "payments"))["access_token"]
    mallory_approval = assert_success(await oauth.request_approval(downstream_hop))
    unaffected_approval = await oauth.create_approval(chain=chain)
    await run_broker_command(broker, "agent", "disable", "mallory")
    assert_oauth_error(await oauth.poll(mallory_approval), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.poll(unaffected_approval), "authorization_pending", "not answered")
    assert_oauth_error(
        await oauth.exchange("travel", chain["travel"], "mallory"), "invalid_target", "mallory is disabled"
    )
    assert_oauth_error(await oauth.revoke("mallory", downstream_hop), "invalid_client", "mallory is disabled", 401)
    for agent, hop in (("payments", downstream_hop), ("mallory", mallory_hop)):
        assert [entry["jti"] for entry in (await oauth.read_feed(agent))["revoked"]] == [decode_claims(hop)["jti"]]

    await run_broker_command(broker, "agent", "enable", "mallory")
    assert_oauth_error(await oauth.exchange("mallory", mallory_hop, "payments"), "invalid_request", "revoked")
    assert_success(await oauth.exchange("travel", chain["travel"], "mallory"))
    await run_broker_command(broker, "agent", "disable", "app")
    assert_oauth_error(await oauth.poll(unaffected_approval), "invalid_grant", "revoked")


async def test_reset_replaces_a_lost_passkey_and_cancels_its_approvals(oauth, broker, alice):
    token = await oauth.get_approval_token(alice)
    invite_url = (await run_broker_command(broker, "user", "invite", "corp|alice", "--reset")).stdout.strip()
    assert_oauth_error(await oauth.redeem(token), "invalid_grant", "cancelled")
    with pytest.raises(PageRequestRejected, match="not registered"):
        await alice.sign_in()
    async with Person(broker.issuer) as new_device:
        await new_device.enrol(invite_url)
        assert await new_device.inbox() == []


async def test_cutoff_covers_a_token_from_a_provider_whose_clock_is_ahead(oauth, broker, provider):
    token = provider.issue_token(iat=int(time.time()) + 9)
    chain = await oauth.create_chain(token)
    await run_broker_command(broker, "chain", "revoke", decode_claims(chain["travel"])["txn"])
    assert_oauth_error(await oauth.start(token), "invalid_request", "Sign the user in again")
