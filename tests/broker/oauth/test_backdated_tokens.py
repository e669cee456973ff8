"""Provider tokens whose `iat` precedes their time of issue."""

import time

import pytest

from hopseal_broker.store.oauth import bulk_revocation
from hopseal_broker.upstream.provider_quirks import get_iat_backdate
from tests.support.oauth_client import assert_oauth_error, assert_success


@pytest.fixture
def settings(settings, provider):
    return settings | {"providers": {"corp": {"issuer": provider.issuer, "iat_backdate_seconds": 300}}}


async def test_only_a_token_issued_after_bulk_revocation_starts_a_chain(broker, oauth, provider):
    stopped_at = int(time.time()) - 20
    await broker.broker.store.write(bulk_revocation.revoke_all_chains, by="operator", now=stopped_at)
    for old_iat in (stopped_at - 300, stopped_at - 1):  # With and without backdating.
        assert_oauth_error(await oauth.start(provider.issue_token(iat=old_iat)), "invalid_request", "issued before")
    assert "access_token" in assert_success(await oauth.start(provider.issue_token(iat=stopped_at + 1 - 300)))


async def test_used_token_is_rejected_after_bulk_revocation(broker, oauth, provider):
    token = provider.issue_token(iat=int(time.time()) - 298)  # The provider's clock is ahead.
    assert_success(await oauth.start(token))
    await broker.broker.store.write(bulk_revocation.revoke_all_chains, by="operator", now=time.time())
    assert_oauth_error(await oauth.start(token), "invalid_request", "issued before")


def test_only_entra_is_backdated_by_default():
    assert get_iat_backdate("https://login.microsoftonline.com/tenant/v2.0") == 300
    assert get_iat_backdate("https://login.microsoftonline.com.example/tenant") == 0
