"""Chains that act for an agent itself."""

import pytest

from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.signing import decode_claims


@pytest.mark.broker(agents={"booking": {"acts_alone": True}})
async def test_grant_requires_acts_alone_and_its_chain_has_no_approver(oauth):
    form = {"grant_type": "client_credentials"}
    assert_oauth_error(
        await oauth.call("travel", "/token", audience="booking", **form), "unauthorized_client", "acts_alone"
    )
    started = assert_success(await oauth.call("booking", "/token", audience="payments", **form))
    assert decode_claims(started["access_token"])["sub"] == "agent|booking"
    assert_success(await oauth.refresh("booking", started["refresh_token"], "payments"))
    assert_oauth_error(await oauth.request_approval(started["access_token"]), "unknown_user_id", "no person")
