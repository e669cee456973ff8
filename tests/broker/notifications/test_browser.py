import asyncio
import json
import struct

import pytest
from playwright.async_api import expect

from tests.broker.notifications.support import Browser
from tests.support.browser import click_button, enrol

# A real subscription requires a push service.
PUSH_MANAGER_STUB = """
const subscription = { toJSON: () => (%s) };
PushManager.prototype.subscribe = async (options) => {
  localStorage.keyBytes = options.applicationServerKey.length;
  return subscription;
};
PushManager.prototype.getSubscription = async () => (localStorage.keyBytes ? subscription : null);
"""
DISPATCH_RENEWAL = """(subscriptions) => new Promise((resolve) => {
  const [oldSubscription, newSubscription] = subscriptions.map((json) => ({ toJSON: () => json }));
  const event = new Event("pushsubscriptionchange");
  self.dispatchEvent(Object.assign(event, { oldSubscription, newSubscription, waitUntil: resolve }));
})"""
LIST_NOTIFICATIONS = (
    "navigator.serviceWorker.ready.then((r) => r.getNotifications()).then((all) => all.map((n) => [n.title, n.data]))"
)


@pytest.mark.broker(issuer_path="/auth")
async def test_browser_subscribes_and_service_worker_shows_notification(broker, oauth, page, receiver):
    phone, root, origin = Browser(), broker.config.url("/"), f"http://localhost:{broker.port}"
    await page.context.grant_permissions(["notifications"], origin=origin)
    await page.add_init_script(PUSH_MANAGER_STUB % json.dumps({"endpoint": phone.form["endpoint"], "keys": phone.form}))
    devtools, registrations = await page.context.new_cdp_session(page), []
    devtools.on("ServiceWorker.workerRegistrationUpdated", lambda event: registrations.extend(event["registrations"]))
    await devtools.send("ServiceWorker.enable")
    await enrol(page, broker)
    await click_button(page, "Notify me on this device")
    await expect(page.get_by_text("Notifications are on")).to_be_visible()
    assert await page.evaluate("localStorage.keyBytes") == "65"
    assert registrations[-1]["scopeURL"] == root

    approval = await oauth.create_approval()
    payload = phone.decrypt((await receiver.wait_for_request(phone.path))[1])
    shown = []
    for data, expected in (
        (payload, [payload["title"], approval["url"]]),
        ({"title": "Elsewhere", "url": "https://other.test/"}, ["Elsewhere", f"{root}inbox"]),
    ):
        push = {"origin": origin, "registrationId": registrations[-1]["registrationId"], "data": json.dumps(data)}
        async with asyncio.timeout(20):
            while expected not in shown:
                await devtools.send("ServiceWorker.deliverPushMessage", push)
                await asyncio.sleep(0.2)
                shown = await page.evaluate(LIST_NOTIFICATIONS)

    renewed = Browser()
    subscriptions = [{"endpoint": browser.form["endpoint"], "keys": browser.form} for browser in (phone, renewed)]
    await page.context.service_workers[0].evaluate(DISPATCH_RENEWAL, subscriptions)
    approval = await oauth.create_approval()
    assert renewed.decrypt((await receiver.wait_for_request(renewed.path))[1])["url"] == approval["url"]

    manifest_response = await devtools.send("Page.getAppManifest")
    manifest = json.loads(manifest_response["data"])
    assert (manifest_response["errors"], manifest["scope"], manifest["display"]) == ([], root, "standalone")
    for icon in manifest["icons"]:
        png = await oauth.get(icon["src"])
        assert png.headers["content-type"] == "image/png"
        assert "{}x{}".format(*struct.unpack(">II", png.content[16:24])) == icon["sizes"]

    await page.add_init_script("delete window.PushManager; navigator.standalone = false")
    await page.reload()
    await expect(page.get_by_text("Add to Home Screen")).to_be_visible()
