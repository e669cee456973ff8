import asyncio
import json
from dataclasses import replace

import pytest
from webauthn.helpers import bytes_to_base64url

from hopseal_broker.store.users import passkeys
from hopseal_broker.testing import Person
from hopseal_broker.testing.passkey import SoftwarePasskey
from tests.broker.pages.support import expect_rejection, sign_options

ADD, REMOVE = "/account/passkeys/add", "/account/passkeys/remove"


async def list_passkey_ids(user):
    return (await user.open("/account")).find_values("data-passkey-id")


@pytest.fixture
async def laptop(broker, alice):
    """Alice in another browser, signed in with a second passkey."""
    async with Person(broker.issuer) as user:
        await alice.add_passkey(user.passkey)
        await user.sign_in()
        yield user


async def test_removal_ends_sessions_and_last_passkey_cannot_be_removed(alice, laptop, url):
    await laptop.remove_passkey(alice.passkey)
    with expect_rejection("signed_out", "requires a session", 200):
        await alice.inbox()
    with expect_rejection("passkey_refused", "not registered here"):
        await alice.sign_in()
    with expect_rejection("last_passkey", "only passkey", 409):
        await laptop.remove_passkey(laptop.passkey)
    await laptop.approve(url)


async def test_addition_requires_an_assertion_bound_to_the_new_key(broker, alice):
    bob, new_passkey = await broker.person("bob"), SoftwarePasskey()
    options = (await alice.post(f"{ADD}/options")).json()
    fields = {"credential": json.dumps(new_passkey.create(options, alice.origin))}
    swapped = {"credential": json.dumps(SoftwarePasskey(new_passkey.credential_id).create(options, alice.origin))}
    request_options = (await alice.post(f"{ADD}/confirmation", fields)).json()
    for form, passkey, reason in (
        (fields, new_passkey, "not one of yours"),
        (fields, bob.passkey, "not one of yours"),
        (fields, replace(alice.passkey, user_verified=False), "not verified"),
        (fields, replace(alice.passkey, client_data={"padding": "x" * 8192}), "over 8192 bytes"),
        (swapped, alice.passkey, "challenge"),
    ):
        with expect_rejection("passkey_refused", reason):
            await alice.post(ADD, form | {"confirmation": sign_options(alice, request_options, passkey)["credential"]})
    fields["confirmation"] = sign_options(alice, request_options)["credential"]
    await alice.post(ADD, fields)
    with expect_rejection("stale_challenge", "already answered"):
        await alice.post(ADD, fields)
    assert len(await list_passkey_ids(alice)) == 2


async def test_removal_requires_an_assertion_bound_to_the_passkey_id(broker, alice, laptop):
    first, second = (bytes_to_base64url(user.passkey.credential_id) for user in (alice, laptop))
    request_options = (await alice.post(f"{REMOVE}/options", {"passkey": second})).json()
    with expect_rejection("stale_challenge", "did not start"):
        await alice.post(REMOVE, {"passkey": first, "confirmation": sign_options(alice, request_options)["credential"]})
    unverified = sign_options(alice, request_options, replace(alice.passkey, user_verified=False))["credential"]
    with expect_rejection("passkey_refused", "not verified"):
        await alice.post(REMOVE, {"passkey": second, "confirmation": unverified})
    with expect_rejection("no_such_passkey", "no such passkey", 404):
        await (await broker.person("bob")).remove_passkey(alice.passkey)


@pytest.mark.both_databases
async def test_concurrent_changes_respect_passkey_count_limits(alice, laptop, monkeypatch):
    monkeypatch.setattr(passkeys, "MAX_PASSKEYS", 3)
    extra_passkeys = [SoftwarePasskey(), SoftwarePasskey()]
    added = await asyncio.gather(
        alice.add_passkey(extra_passkeys[0]), laptop.add_passkey(extra_passkeys[1]), return_exceptions=True
    )
    assert [error.code for error in added if error] == ["too_many_passkeys"]
    await alice.remove_passkey(extra_passkeys[added.index(None)])
    removals = alice.remove_passkey(laptop.passkey), laptop.remove_passkey(alice.passkey)
    removed = await asyncio.gather(*removals, return_exceptions=True)
    assert removed.count(None) == 1
    assert len(await list_passkey_ids((alice, laptop)[removed.index(None)])) == 1
