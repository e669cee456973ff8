"""Double taps, live updates and expired sessions, in Chromium."""

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tests.broker.oauth.test_pushed_requests import build_consent_url, push_request
from tests.broker.pages.support import build_budget_parameter
from tests.e2e.secrets.test_private_input import PASSPORT
from tests.support.browser import click_button, enrol
from tests.support.oauth_client import assert_success
from tests.support.sample_config import BOOK, CHARGE, PAYMENT

FINISH_ANIMATIONS = "document.getAnimations().forEach((animation) => animation.finish())"
# Records whether each submission proceeds, and then cancels it so that the page stays.
SUBMIT_TWICE = """(form) => {
  const submissions = [];
  const record = (event) => {
    submissions.push(!event.defaultPrevented);
    event.preventDefault();
  };
  addEventListener("submit", record);
  form.requestSubmit();
  form.requestSubmit();
  return submissions;
}"""


async def tap_centre(page, locator):
    """Unlike Locator.tap, it does not wait until the element accepts pointer events."""
    await locator.scroll_into_view_if_needed()
    box = await locator.bounding_box()
    await page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


async def test_a_second_tap_does_not_stop_the_next_job(broker, oauth, page):
    await enrol(page, broker)
    for _ in range(3):
        assert_success(await oauth.start())
    await page.goto(broker.config.url("/account"))
    stop_button = page.get_by_role("button", name="Stop this job").first
    await stop_button.tap()
    await expect(page.locator("[data-job]")).to_have_count(2)
    await page.wait_for_load_state()
    # Rewinds to 300 ms after the page appeared, so that the result does not depend on this machine's speed.
    await page.evaluate("""() => {
      for (const button of document.querySelectorAll("button")) {
        button.style.animationName = "none";
        button.offsetHeight;
        button.style.animationName = "";
        for (const animation of button.getAnimations()) { animation.pause(); animation.currentTime = 300; }
      }
      window.submitCount = 0;
      addEventListener("submit", () => window.submitCount++);
    }""")
    await tap_centre(page, stop_button)
    assert await page.evaluate("window.submitCount") == 0
    await page.evaluate(FINISH_ANIMATIONS)
    await tap_centre(page, stop_button)
    await expect(page.locator("[data-job]")).to_have_count(1)
    await page.wait_for_load_state()
    assert await page.locator("[data-job] form").evaluate(SUBMIT_TWICE) == [True, False]


async def test_inbox_rows_keep_their_positions(broker, oauth, page, check):
    await enrol(page, broker)
    first, second = [await oauth.create_approval(PAYMENT | {"amount": amount}) for amount in ("1", "1250000")]
    row = page.locator(f"a[href='{second['url']}']")
    expected_box = await row.bounding_box()
    await oauth.revoke("payments", first["auth_req_id"])
    await oauth.create_approval(PAYMENT | {"amount": "3"})
    await expect(page.locator(".inbox li")).to_have_count(3)
    await check("inbox-ended-row", "No longer waiting")
    await page.evaluate("document.getElementById('offline').hidden = false")
    assert await row.bounding_box() == expected_box
    await expect(page).to_have_title("(2) Inbox · Hopseal")


async def test_consent_survives_sign_in_a_double_tap_and_back(broker, oauth, page, check):
    await broker.host("app", Starlette(routes=[Route("/callback", HTMLResponse("<link rel=icon href=data:,>"))]))
    await enrol(page, broker)
    await page.goto(build_consent_url(oauth, await push_request(oauth, **build_budget_parameter("900"))))
    await page.get_by_label("Budget for this job").fill("50")
    await page.locator(f"[value='{CHARGE}']").uncheck()
    await page.context.clear_cookies()
    await click_button(page, "Allow")
    await click_button(page, "Sign in")
    await check("consent-restored", "Your choices are kept")
    await expect(page.get_by_label("Budget for this job")).to_have_value("50")
    await page.get_by_role("button", name="Allow").dblclick()
    await page.wait_for_url("**/callback?*")
    assert assert_success(await oauth.exchange_code(page.url))["scope"] == BOOK
    await page.go_back()
    await check("consent-allowed", "Its job is running")
    await expect(page.get_by_text("50.00")).to_be_visible()
    await click_button(page, "Stop this job")
    await expect(page.get_by_text("started is stopped")).to_be_visible()


@pytest.mark.broker(agents={"payments": {"may_ask": dict.fromkeys(("payment", "private_input"), CHARGE)}})
async def test_ended_session_preserves_input_and_offers_sign_in(broker, oauth, page, check):
    await enrol(page, broker)
    approval = await oauth.create_approval(PASSPORT)
    await page.goto(approval["url"])
    await page.get_by_label("Passport number").fill("X1234567")
    await page.evaluate("fetch('/sign-out', { method: 'POST' }).then(() => null)")
    await check("private-input-signed-out", "To keep what you typed")
    await expect(page.get_by_label("Passport number")).to_have_value("X1234567")

    await click_button(page, "Deny")
    await click_button(page, "Sign in")
    await check("session-ended", "that button did nothing. Press it again")
    await page.get_by_label("Passport number").fill("X1234567")
    await click_button(page, "Approve")
    await expect(page.get_by_text("can use your approval once")).to_be_visible()
    await expect(page.get_by_text("that button did nothing")).to_have_count(0)

    assert_success(await oauth.redeem(assert_success(await oauth.poll(approval))["access_token"], PASSPORT))
    await page.goto("about:blank")
    await page.context.clear_cookies()
    await page.goto(f"{approval['url']}/receipt")
    await click_button(page, "Sign in")
    await expect(page.get_by_role("link", name="Download the receipt")).to_be_visible()
