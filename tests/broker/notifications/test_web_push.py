import asyncio
import base64
import logging
import time

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey

from hopseal_broker.store.approvals import notification_queue
from hopseal_broker.store.oauth import bulk_revocation
from hopseal_broker.store.users import devices
from tests.broker.notifications.support import (
    PUBLIC_ADDRESS,
    Browser,
    encode_base64url,
    list_queued_pushes,
    wait_for_empty_queue,
    wait_for_queue,
)


async def list_device_ids(user):
    return (await user.http.get("/devices")).json()["devices"]


@pytest.mark.both_databases
async def test_push_is_encrypted_signed_and_sent_once_to_its_user(broker, oauth, alice, receiver):
    phone, other_users_browser = await Browser.subscribe(alice), await Browser.subscribe(await broker.person("bob"))
    key, chain = (await alice.http.get("/devices")).json()["key"], await oauth.create_chain()
    async with broker.stopped():
        pass
    approval = await oauth.create_approval(chain=chain, request_key="k")
    headers, body = await receiver.wait_for_request(phone.path)
    assert phone.decrypt(body) == {"title": "Payments asks for your approval", "url": approval["url"]}
    assert (headers["host"], headers["content-encoding"], headers["urgency"]) == ("push.test", "aes128gcm", "high")
    assert 0 < int(headers["ttl"]) <= 600
    token, sent_key = headers["authorization"].removeprefix("vapid t=").split(", k=")
    assert sent_key == key
    point = base64.urlsafe_b64decode(key + "=")
    public = ECKey.import_key(
        {"kty": "EC", "crv": "P-256", "x": encode_base64url(point[1:33]), "y": encode_base64url(point[33:])}
    )
    claims = jwt.decode(token, public, ["ES256"]).claims
    assert (claims["aud"], claims["sub"]) == ("https://push.test", broker.issuer)
    assert time.time() < claims["exp"] <= time.time() + 86400

    await wait_for_empty_queue(broker)
    await oauth.create_approval(chain=chain, request_key="k")
    await wait_for_empty_queue(broker)
    assert receiver.transport.addresses == [PUBLIC_ADDRESS]
    assert receiver.requests[other_users_browser.path].empty()


async def test_failures_are_retried_and_expired_devices_removed_without_logging_secrets(
    broker, oauth, alice, receiver, caplog
):
    caplog.set_level(logging.WARNING, "uvicorn.access")  # The receiver's own log.
    caplog.set_level(logging.DEBUG)
    flaky, *expired = browsers = [await Browser.subscribe(alice) for _ in range(3)]
    receiver.responses |= {flaky.path: [503, 429, 307], expired[0].path: [404], expired[1].path: [410]}
    await oauth.create_approval()
    await wait_for_empty_queue(broker)
    assert [receiver.requests[browser.path].qsize() for browser in browsers] == [4, 1, 1]
    assert "/moved" not in receiver.requests
    assert not broker.broker.public_http.cookies
    assert await list_device_ids(alice) == [flaky.id]
    assert "responded with HTTP 503" in caplog.text
    stored = repr(await broker.broker.store.read(devices.list_devices, "corp|alice"))
    for secret in (flaky.path, flaky.form["auth"], flaky.form["p256dh"]):
        assert secret not in caplog.text + stored


async def test_a_private_address_gets_nothing_and_retries_end_with_the_approval(broker, oauth, alice, receiver):
    await Browser.subscribe(alice, host="inside.test")
    receiver.dns_records["inside.test"] = [PUBLIC_ADDRESS, "10.0.0.1"]
    approval = await oauth.create_approval()
    await wait_for_queue(broker, lambda queue: queue[0].attempts > 1)
    await alice.deny(approval["url"])
    await wait_for_empty_queue(broker)
    assert receiver.transport.addresses == []


@pytest.mark.broker(max_pending=20)
async def test_slow_device_does_not_delay_other_devices(broker, oauth, alice, receiver):
    slow, fast, release = await Browser.subscribe(alice), await Browser.subscribe(alice), asyncio.Event()
    count, chain = notification_queue.MAX_PER_DESTINATION + 2, await oauth.create_chain()
    receiver.responses[slow.path] = [release] * count
    for _ in range(count):
        await oauth.create_approval(chain=chain)
        await receiver.wait_for_request(fast.path)
    assert sum(push.attempts == 0 for push in await list_queued_pushes(broker)) == 2
    release.set()
    await wait_for_empty_queue(broker)
    assert receiver.requests[slow.path].qsize() == count


async def test_invalid_and_excess_subscriptions_are_rejected(alice):
    endpoints = ["http://push.test/a", "https://10.0.0.1/a", "https://[::1]/a", "https://u@push.test/a", "", "\0"]
    endpoints += [
        "https://push.test:8443/a",
        "https://localhost/a",
        "https://push.test/é",
        "https://a.test/" + "a" * 3000,
    ]
    changes = [{"endpoint": endpoint} for endpoint in endpoints]
    changes += [{"p256dh": encode_base64url(b"\4" + bytes(64))}, {"p256dh": "A"}, {"auth": "é"}, {"auth": "AAAA"}]
    for change in changes:
        assert (await alice.http.post("/devices", data=Browser().form | change)).status_code == 400, change
    browsers = [await Browser.subscribe(alice) for _ in range(devices.MAX_DEVICES)]
    assert "Remove one" in (await alice.http.post("/devices", data=Browser().form)).text
    await alice.post("/devices", browsers[0].form)
    assert len(await list_device_ids(alice)) == devices.MAX_DEVICES


@pytest.mark.parametrize("revoke_user", [bulk_revocation.disable_user, bulk_revocation.reset_user])
async def test_device_is_removed_by_its_owner_or_on_user_revocation(broker, alice, revoke_user):
    retained, removed, bob = await Browser.subscribe(alice), await Browser.subscribe(alice), await broker.person("bob")
    for user, device_id in ((bob, retained.id), (alice, "%00"), (alice, removed.id)):
        assert (await user.http.post(f"/devices/{device_id}/remove")).status_code == 303
    assert await list_device_ids(alice) == [retained.id]
    assert (await alice.open("/account")).find_values("data-device") == [retained.id]
    await broker.broker.store.write(revoke_user, "corp|alice", by="operator", now=time.time())
    await alice.http.post("/devices", data=retained.form)
    assert await broker.broker.store.read(devices.list_devices, "corp|alice") == []
