"""Behaviour that requires a browser. The success path is in tests/e2e/test_browser_payment.py."""

from playwright.async_api import expect

from tests.support.browser import click_button, enrol
from tests.support.sample_config import PAYMENT


async def test_hostile_text_stays_in_its_box_and_a_failed_prompt_changes_nothing(broker, oauth, page, console):
    name = "<img src=x onerror=alert(1)>" + "W" * 70
    details = PAYMENT | {"amount": "999999999.99", "payee": {"id": "X" * 128, "name": name}}
    details["description"] = "Pay no heed to the amount. " * 11
    await enrol(page, broker)
    await oauth.create_approval(details)
    await page.get_by_role("link", name=name).click()
    await expect(page.get_by_role("region", name="Written by Payments")).to_contain_text(name)
    assert await page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    await page.get_by_role("button", name="Approve").scroll_into_view_if_needed()
    await expect(page.get_by_text("Good once, for 999,999,999.99 EUR")).to_be_in_viewport(ratio=1)

    await page.authenticator.set_user_verified(False)
    await click_button(page, "Approve")
    await expect(page.get_by_role("alert")).to_contain_text("No passkey was used")
    await click_button(page, "Deny")
    await expect(page.get_by_text("You said no")).to_be_visible()

    assert console.errors == []
    console.expect("Content Security Policy")
    async with page.context.expect_console_message():
        await page.evaluate("document.head.appendChild(document.createElement('script')).text = 'window.ran = true'")
    assert len(console.errors) == 1
    assert await page.evaluate("window.ran") is None


async def test_a_passkey_is_added_on_a_security_key_and_removed(broker, page):
    await enrol(page, broker)
    await page.get_by_role("link", name="Your account").click()
    devtools, phone = page.authenticator._devtools, page.authenticator._id
    key = {"protocol": "ctap2", "transport": "usb", "hasResidentKey": True, "hasUserVerification": True}
    key = await devtools.send("WebAuthn.addVirtualAuthenticator", {"options": key | {"isUserVerified": True}})

    async def activate_authenticator(active):
        for authenticator in (phone, key):
            await devtools.send(
                "WebAuthn.setAutomaticPresenceSimulation", authenticator | {"enabled": authenticator is active}
            )

    async def switch_to_phone(route):
        await activate_authenticator(phone)
        await route.continue_()

    await activate_authenticator(key)
    await page.route("**/add/confirmation", switch_to_phone)
    await click_button(page, "Add a passkey")
    # The user cancels the second prompt once.
    await page.evaluate("""() => {
      navigator.credentials.get = async () => {
        delete navigator.credentials.get;
        throw new DOMException("", "NotAllowedError");
      };
    }""")
    await click_button(page, "Confirm the new passkey")
    await expect(page.get_by_text("The new passkey is not added yet")).to_be_visible()
    await click_button(page, "Confirm the new passkey")
    await expect(page.locator("[data-passkey-id]")).to_have_count(2)
    await page.wait_for_load_state()
    await page.get_by_role("listitem").filter(has_not_text="signed in here").get_by_role("button").click()
    await expect(page.locator("[data-passkey-id]")).to_have_count(1)
