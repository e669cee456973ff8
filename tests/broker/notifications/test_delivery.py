"""Push service responses, subscription renewal and bursts."""

import time

import pytest
from joserfc import jws
from sqlalchemy import update

from hopseal_broker.config import Notify
from hopseal_broker.notifications.web_push_channel import parse_retry_after
from hopseal_broker.store.approvals import notification_queue
from hopseal_broker.store.models import Push
from tests.broker.notifications.support import Browser, list_queued_pushes, wait_for_empty_queue, wait_for_queue


async def test_retry_after_delays_every_push_to_the_device(broker, oauth, alice, receiver):
    phone, earliest_retry = await Browser.subscribe(alice), time.time() + 300
    receiver.responses[phone.path] = [(429, {"Retry-After": "300"})]
    for _ in range(2):
        await oauth.create_approval()
        await wait_for_queue(broker, lambda queue: all(push.due_at >= earliest_retry for push in queue))
    assert len(await list_queued_pushes(broker)) == 2
    assert receiver.requests[phone.path].qsize() == 1


def test_retry_after_accepts_seconds_and_dates():
    values = ["120", "Thu, 01 Jan 1970 00:02:00 GMT", "9" * 5000, "-1", "nan", ""]
    assert [parse_retry_after(value, 20) for value in values] == [120, 100, 86400, 0, 0, 0]


@pytest.mark.parametrize("notify", [{"contact": "mailto:ops@example.com"}])
async def test_rejected_push_is_not_retried_and_names_the_contact_setting(broker, oauth, alice, receiver, caplog):
    phone = await Browser.subscribe(alice)
    receiver.responses[phone.path] = [403]
    await oauth.create_approval()
    headers, _ = await receiver.wait_for_request(phone.path)
    await wait_for_empty_queue(broker)
    token = headers["authorization"].removeprefix("vapid t=").partition(",")[0]
    assert b"mailto:ops@example.com" in jws.extract_compact(token.encode()).payload
    assert receiver.requests[phone.path].empty()
    assert "notify.contact" in caplog.text
    assert (await alice.http.get("/devices")).json()["devices"] == [phone.id]


@pytest.mark.parametrize("contact", ["mailto:a@localhost", "mailto:a@host.local", "a@example.com", "http://a.com"])
def test_contact_must_be_a_public_uri(contact):
    with pytest.raises(ValueError, match="public domain"):
        Notify(contact=contact)


@pytest.mark.both_databases
async def test_renewal_requires_the_old_secret_and_no_session(oauth, alice, receiver):
    old_browser, new_browser = await Browser.subscribe(alice), Browser()
    alice.http.cookies.clear()
    form = new_browser.form | {"old_endpoint": old_browser.form["endpoint"], "old_auth": old_browser.form["auth"]}
    rejected = await alice.http.post("/devices/renew", data=form | {"old_auth": new_browser.form["auth"]})
    assert "match no registered device" in rejected.text
    await alice.post("/devices/renew", form)
    assert (await alice.http.post("/devices/renew", data=form)).status_code == 404
    approval = await oauth.create_approval()
    assert new_browser.decrypt((await receiver.wait_for_request(new_browser.path))[1])["url"] == approval["url"]
    assert receiver.requests[old_browser.path].empty()


async def test_renewed_device_is_removed_by_its_original_id(alice, receiver):
    browser = await Browser.subscribe(alice)
    (original_id,) = (await alice.http.get("/devices")).json()["devices"]
    for _ in range(2):
        previous, browser = browser.form, Browser()
        credentials = {"old_endpoint": previous["endpoint"], "old_auth": previous["auth"]}
        await alice.post("/devices/renew", browser.form | credentials)
    assert f"/devices/{original_id}/remove" in (await alice.http.get("/account")).text
    await alice.post(f"/devices/{original_id}/remove", {})
    assert (await alice.http.get("/devices")).json()["devices"] == []


@pytest.mark.both_databases
async def test_burst_of_withdrawn_requests_shares_one_push(broker, oauth, alice, receiver, monkeypatch):
    monkeypatch.setattr(notification_queue, "BURST_SECONDS", 2**30)  # No interval ends during the test.
    phone, chain = await Browser.subscribe(alice), await oauth.create_chain()
    for index in range(20):
        approval = await oauth.create_approval(chain=chain)
        if index == 0:
            assert phone.decrypt((await receiver.wait_for_request(phone.path))[1])["url"] == approval["url"]
        assert (await oauth.revoke("payments", approval["auth_req_id"])).status_code == 200
    for _ in range(2):
        await oauth.create_approval(chain=chain)
    assert receiver.requests[phone.path].empty()

    await broker.broker.store.write(lambda connection: connection.execute(update(Push).values(due_at=0)).rowcount)
    broker.broker.store.watchers.wake(notification_queue.TOPIC)
    await wait_for_empty_queue(broker)
    expected = {"title": "Payments asks for 2 approvals", "url": f"{broker.issuer}/inbox"}
    assert phone.decrypt((await receiver.wait_for_request(phone.path))[1]) == expected
    assert receiver.requests[phone.path].empty()
