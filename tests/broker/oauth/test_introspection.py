"""The introspection endpoint (RFC 7662)."""

from tests.support.oauth_client import assert_success
from tests.support.signing import decode_claims

INACTIVE = {"active": False}


async def test_hop_is_active_only_for_its_holder_and_audience(oauth):
    hop = (await oauth.create_chain())["booking"]
    for party in ("travel", "booking"):
        assert await oauth.introspect(party, hop) == {"active": True, "token_type": "DPoP", **decode_claims(hop)}
    for other in ("app", "payments", "mallory"):
        assert await oauth.introspect(other, hop) == INACTIVE


async def test_revoked_expired_or_malformed_token_is_inactive(oauth, advance_clock):
    chain, other = await oauth.create_chain(), await oauth.create_chain()
    assert_success(await oauth.revoke("app", chain["travel"]))
    assert await oauth.introspect("booking", chain["booking"]) == INACTIVE
    assert await oauth.introspect("booking", "no.such.token") == INACTIVE
    advance_clock(121)
    assert await oauth.introspect("booking", other["booking"]) == INACTIVE
    assert (await oauth.introspect("app", other["lease"]))["active"]
    assert await oauth.introspect("travel", other["lease"]) == INACTIVE


async def test_approval_token_is_active_until_it_is_redeemed(oauth, alice):
    token = await oauth.get_approval_token(alice)
    assert (await oauth.introspect("payments", token))["authorization_details"][0]["amount"] == "412.50"
    assert await oauth.introspect("booking", token) == INACTIVE
    assert_success(await oauth.redeem(token))
    assert await oauth.introspect("payments", token) == INACTIVE
