import json

from hopseal_broker.store.users.invites import INVITE_SECONDS
from hopseal_broker.testing import SoftwarePasskey
from tests.broker.pages.support import create_invite_secret, expect_rejection


def build_passkey_with_key(changes):
    passkey = SoftwarePasskey()
    cose = passkey.build_cose_key() | changes
    passkey.build_cose_key = lambda: cose
    return passkey


async def test_an_invite_enrols_and_signs_in_once(broker, anonymous_client):
    invite = await broker.invite("bob")
    await anonymous_client.enrol(invite)
    assert await anonymous_client.inbox() == []
    anonymous_client.passkey = SoftwarePasskey()
    with expect_rejection("dead_invite", "already used"):
        await anonymous_client.enrol(invite)


async def test_replaced_or_expired_invite_is_rejected(broker, anonymous_client, advance_clock):
    first, second = await broker.invite("bob"), await broker.invite("bob")
    with expect_rejection("dead_invite", "Ask for a new one"):
        await anonymous_client.enrol(first)
    advance_clock(INVITE_SECONDS)
    with expect_rejection("dead_invite", "expired"):
        await anonymous_client.enrol(second)


async def test_an_invite_cannot_add_a_second_passkey(broker, alice, anonymous_client):
    with expect_rejection("has_passkey", "cannot add another", 409):
        await anonymous_client.enrol(await broker.invite("corp|alice"))


async def test_invalid_registration_is_rejected_without_consuming_the_invite(broker, alice, anonymous_client):
    invite = await broker.invite("bob")
    for anonymous_client.passkey, reason in [
        (build_passkey_with_key({3: -36}), "Unsupported credential public key alg"),
        (build_passkey_with_key({1: 3, 3: -257, -1: b"\xff" * 128, -2: b"\x01\x00\x01"}), "too weak"),
        (build_passkey_with_key({3: -257}), "does not fit its algorithm"),
        (SoftwarePasskey(user_verified=False), "not verified"),
        (SoftwarePasskey(user_present=False), "not present"),
        (SoftwarePasskey(credential_id=alice.passkey.credential_id), "already registered"),
        (SoftwarePasskey(credential_id=bytes(1024)), "too long"),
        (SoftwarePasskey(rp_id="other.test"), "RP ID"),
        (SoftwarePasskey(client_data={"origin": "http://localhost:1"}), "origin"),
        (SoftwarePasskey(client_data={"challenge": "AAAA"}), "challenge"),
        (SoftwarePasskey(client_data={"crossOrigin": True}), "in a frame"),
    ]:
        with expect_rejection("passkey_refused", reason):
            await anonymous_client.enrol(invite)
    anonymous_client.passkey = SoftwarePasskey()
    await anonymous_client.enrol(invite)
    await alice.sign_in()


async def test_a_challenge_belongs_to_one_invite(broker, anonymous_client):
    bob, carol = await create_invite_secret(broker, "bob"), await create_invite_secret(broker, "carol")
    options = (await anonymous_client.post("/enrol/options", {"invite": bob})).json()
    credential = json.dumps(anonymous_client.passkey.create(options, anonymous_client.origin))
    with expect_rejection("stale_challenge", "did not start"):
        await anonymous_client.post("/enrol", {"invite": carol, "credential": credential})
    await anonymous_client.post("/enrol", {"invite": bob, "credential": credential})
