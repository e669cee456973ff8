"""Only a fresh sign-in at a provider can enrol a passkey, and only the first."""

import asyncio
import json
import time

import httpx
import pytest

from hopseal_broker.store.oauth import bulk_revocation
from hopseal_broker.store.users import passkeys
from hopseal_broker.testing import Person, SoftwarePasskey
from tests.broker.pages.support import expect_rejection, get_approval_state
from tests.support.signing import OMIT

pytestmark = pytest.mark.usefixtures("oidc_login_settings")


async def get_eligibility(user, url="/inbox"):
    return (await user.open(url)).find_values("data-eligibility")


async def create_registration_form(user):
    options = (await user.post("/first-passkey/options")).json()
    return {"credential": json.dumps(user.passkey.create(options, user.origin))}


async def test_an_approval_leads_to_a_first_passkey_and_never_to_a_second(
    broker, oauth, anonymous_client, sign_in_at_provider
):
    url, invite = (await oauth.create_approval())["url"], await broker.invite("corp|alice")
    with expect_rejection("signed_out", "sign in", 403):
        await anonymous_client.create_first_passkey()
    assert await sign_in_at_provider(anonymous_client, url=url) == url
    assert await get_eligibility(anonymous_client, url) == await get_eligibility(anonymous_client) == ["fresh"]
    with expect_rejection("no_passkey", "no Approve button", 200):
        await anonymous_client.approve(url)
    await anonymous_client.create_first_passkey()
    await anonymous_client.approve(url)
    assert await get_approval_state(anonymous_client, url) == "approved"

    await anonymous_client.sign_out()
    await sign_in_at_provider(anonymous_client)
    anonymous_client.passkey = SoftwarePasskey()
    assert await get_eligibility(anonymous_client) == []
    with expect_rejection("has_passkey", "cannot add another", 409):
        await anonymous_client.create_first_passkey()
    with expect_rejection("dead_invite", "already used"):
        await anonymous_client.enrol(invite)


async def test_freshness_is_measured_from_auth_time_to_enrolment(anonymous_client, sign_in_at_provider, advance_clock):
    await sign_in_at_provider(anonymous_client, auth_time=int(time.time()) - 301)  # A provider that ignores max_age.
    assert await get_eligibility(anonymous_client) == ["stale"]
    with expect_rejection("not_fresh", "too old", 403):
        await anonymous_client.create_first_passkey()
    assert httpx.URL(await anonymous_client.leave_for("corp")).params["max_age"] == "0"

    await sign_in_at_provider(anonymous_client, auth_time=int(time.time()) - 200)
    form = await create_registration_form(anonymous_client)
    advance_clock(101)
    with expect_rejection("not_fresh", "too old", 403):
        await anonymous_client.post("/first-passkey", form)
    await sign_in_at_provider(anonymous_client)
    with expect_rejection("stale_challenge", "did not start"):
        await anonymous_client.post("/first-passkey", form)
    await anonymous_client.create_first_passkey()


async def test_first_passkey_requires_an_invite_without_auth_time(broker, anonymous_client, sign_in_at_provider):
    await sign_in_at_provider(anonymous_client, auth_time=OMIT)
    assert await get_eligibility(anonymous_client) == ["undated"]
    with expect_rejection("not_fresh", "did not say when", 403):
        await anonymous_client.create_first_passkey()
    await anonymous_client.enrol(await broker.invite("corp|alice"))


@pytest.mark.parametrize("oidc_login_settings", [{"assume_fresh_sign_in": True}], indirect=True)
async def test_auth_time_and_reset_override_assume_fresh_sign_in(
    broker, anonymous_client, sign_in_at_provider, advance_clock
):
    await sign_in_at_provider(anonymous_client, auth_time=1)
    assert await get_eligibility(anonymous_client) == ["stale"]
    await sign_in_at_provider(anonymous_client, auth_time=OMIT)
    await anonymous_client.create_first_passkey()
    await broker.broker.store.write(bulk_revocation.reset_user, "corp|alice", by="test", now=time.time())
    advance_clock(3600)
    with expect_rejection("not_fresh", "was reset", 403):
        await sign_in_at_provider(anonymous_client, auth_time=OMIT)


@pytest.mark.parametrize("revoke_user", [bulk_revocation.reset_user, bulk_revocation.disable_user])
async def test_authentication_before_reset_or_disable_is_rejected(
    broker, anonymous_client, sign_in_at_provider, advance_clock, revoke_user
):
    store, revoked_at = broker.broker.store, int(time.time())
    await sign_in_at_provider(anonymous_client, auth_time=revoked_at)
    form = await create_registration_form(anonymous_client)
    await store.write(revoke_user, "corp|alice", by="test", now=revoked_at)
    await store.write(bulk_revocation.enable_principal, "corp|alice")
    with expect_rejection("signed_out", "sign in", 403):
        await anonymous_client.post("/first-passkey", form)
    advance_clock(30)
    for auth_time in (revoked_at, revoked_at + 10):  # The second is from a provider whose clock is ahead.
        with expect_rejection("not_fresh", "was reset", 403):
            await sign_in_at_provider(anonymous_client, auth_time=auth_time)
    await sign_in_at_provider(anonymous_client)
    await anonymous_client.create_first_passkey()


@pytest.mark.both_databases
async def test_only_one_concurrent_enrolment_succeeds(broker, anonymous_client, sign_in_at_provider):
    async with Person(broker.issuer) as second, Person(broker.issuer) as third:
        forms = {}
        for user in (anonymous_client, second, third):
            await sign_in_at_provider(user)
            forms[user] = await create_registration_form(user)
        posts = (user.http.post("/first-passkey", data=form) for user, form in forms.items())
        assert sorted(response.status_code for response in await asyncio.gather(*posts)) == [204, 409, 409]
    assert len(await broker.broker.store.read(passkeys.list_passkey_ids, "corp|alice")) == 1
