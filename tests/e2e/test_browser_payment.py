"""An end-to-end payment in Chromium, through the four agents of the trip example."""

from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from hopseal_trip import booking, payments, travel
from hopseal_trip.assistant import Assistant
from tests.support.browser import click_button, enrol


class CountingProcessor(payments.Processor):
    """Records every call, so that the idempotency key cannot hide a second charge."""

    def __init__(self):
        super().__init__()
        self.calls = []

    async def charge(self, charge, *, idempotency_key):
        self.calls.append((idempotency_key, charge))


async def test_alice_approves_the_trip_in_her_browser_and_pays_once(broker, page):
    processor, session = CountingProcessor(), {}
    assistant = Assistant(broker.agent("app"), broker.url("travel"), f"{broker.url('app')}/callback")

    async def handle_callback(request):
        await assistant.callback(session, str(request.url))
        return HTMLResponse('<link rel="icon" href="data:,"><h1>Where to?</h1>')

    await broker.host("app", Starlette(routes=[Route("/callback", handle_callback)]))
    await broker.host("travel", travel.create_app(broker.agent("travel"), broker.url("booking")))
    await broker.host("booking", booking.create_app(broker.agent("booking"), broker.url("payments")))
    await broker.host("payments", payments.create_app(broker.agent("payments"), processor))

    await enrol(page, broker, "alice")
    await click_button(page, "Sign out")
    await click_button(page, "Sign in")
    await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()

    await page.goto(await assistant.sign_in(session))
    await expect(page.get_by_role("heading")).to_have_text("Trip Assistant wants to act for you")
    await click_button(page, "Allow")
    await expect(page.get_by_role("heading")).to_have_text("Where to?")

    # Create the approval after the stream opens, so that only the stream can have delivered it.
    async with page.expect_response("**/inbox/events"):
        await page.goto(broker.config.url("/inbox"))
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.evaluate("window.neverReloaded = true")
    await assistant.book(session, "Two nights in Lisbon")
    request = page.get_by_role("link", name="412.50 EUR")
    await expect(request).to_contain_text("Hotel Lisboa")
    assert await page.evaluate("window.neverReloaded")

    await request.click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Payments asks you to pay 412.50 EUR")
    await expect(page.get_by_role("region", name="Path verified by Hopseal").get_by_role("listitem")).to_have_text(
        ["Trip Assistant started for alice", "Travel", "Booking", "Payments made this request"]
    )
    agent_text = page.get_by_role("region", name="Written by Payments")
    await expect(agent_text).to_contain_text("Hotel Lisboa")
    await expect(agent_text).to_contain_text(payments.HOTEL.id)
    assert processor.calls == []

    await click_button(page, "Approve")
    await expect(page.get_by_text("Approved and used")).to_be_visible()
    trip = await assistant.outcome(session)
    (receipt,) = trip.receipts
    assert receipt.path == ("app", "travel", "booking", "payments")
    assert processor.calls == [(receipt.id, payments.Charge("local|alice", "412.50", "EUR", payments.HOTEL))]
    assert trip.text.endswith("Paid 412.50 EUR to Hotel Lisboa.")
