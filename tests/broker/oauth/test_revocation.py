"""The revocation endpoint (RFC 7009), and its effect on derived tokens and approvals."""

import pytest

from tests.support.oauth_client import assert_oauth_error, assert_success

pytestmark = pytest.mark.both_databases


async def test_revoking_a_hop_revokes_descendants_and_not_siblings(oauth):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    sibling = assert_success(await oauth.exchange("travel", chain["travel"], "booking"))["access_token"]
    assert_success(await oauth.revoke("travel", chain["booking"]))
    assert_oauth_error(await oauth.exchange("booking", chain["booking"], "payments"), "invalid_request", "revoked")
    assert_oauth_error(await oauth.refresh("booking", lease, "payments"), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.take_lease("payments", chain["payments"]), "invalid_request", "revoked")
    assert_oauth_error(await oauth.request_approval(chain["payments"]), "invalid_request", "revoked")
    assert_success(await oauth.exchange("booking", sibling, "payments"))


async def test_revoking_an_expired_hop_revokes_the_lease_below_it(oauth, advance_clock):
    chain = await oauth.create_chain()
    lease = assert_success(await oauth.take_lease("booking", chain["booking"]))["access_token"]
    advance_clock(300)
    assert_success(await oauth.revoke("app", chain["travel"]))
    assert_oauth_error(await oauth.refresh("booking", lease, "payments"), "invalid_grant", "revoked")
    assert_success(await oauth.refresh("app", chain["lease"], "travel"))


async def test_revoking_the_root_lease_ends_the_chain(oauth, alice):
    chain, other = await oauth.create_chain(), await oauth.create_chain()
    pending, approved = await oauth.create_approval(chain=chain), await oauth.create_approval(chain=chain)
    await alice.approve(approved["url"])
    collected = await oauth.get_approval_token(alice, chain=chain)
    for _ in range(2):
        assert_success(await oauth.revoke("app", chain["lease"]))
    assert_oauth_error(await oauth.refresh("app", chain["lease"], "travel"), "invalid_grant", "revoked")
    for approval in (pending, approved):
        assert_oauth_error(await oauth.poll(approval), "invalid_grant", "revoked")
    assert_oauth_error(await oauth.redeem(collected), "invalid_grant", "cancelled")
    assert await alice.inbox() == []
    assert_success(await oauth.refresh("app", other["lease"], "travel"))


async def test_only_the_holder_revokes(oauth):
    chain = await oauth.create_chain()
    approval = await oauth.create_approval(chain=chain)
    for token in (chain["lease"], chain["booking"]):
        assert_oauth_error(await oauth.revoke("mallory", token), "unauthorized_client", "issued to")
    for token in (approval["auth_req_id"], approval["notice"], "never.a.token"):
        assert_success(await oauth.revoke("mallory", token))
    assert_oauth_error(await oauth.poll(approval), "authorization_pending", "not answered")
    assert_success(await oauth.exchange("booking", chain["booking"], "payments"))
