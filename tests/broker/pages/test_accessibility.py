"""Opens every page in Chromium at phone size, and audits it with axe-core in light and dark mode."""

from playwright.async_api import expect

from tests.broker.pages.support import ACTION, STEP_UP, allow_all_approval_types, build_budget_parameter
from tests.support.browser import click_button
from tests.support.oauth_client import assert_success
from tests.support.sample_config import PAYMENT


@allow_all_approval_types
async def test_every_page(oidc_login_settings, broker, oauth, provider, page, console, check):
    url = broker.config.url
    await page.goto(url("/account"))
    await check("sign-in", "Use your passkey")
    login_response = await page.request.post(url("/providers/corp/sign-in"), headers={"Origin": broker.issuer})
    await page.goto(provider.authorize((await login_response.json())["url"]))
    await check("first-passkey", "You need a passkey")
    await page.goto(await broker.invite("corp|alice"))
    await check("enrol", "This invite is for")
    await click_button(page, "Create passkey")
    await check("empty-inbox", "Nothing is waiting")

    console.expect("status of 40[04]")
    await page.goto(url("/approvals/0"))
    await check("error", "Nothing here")
    await page.goto(oauth.build_authorize_url(**build_budget_parameter("900")))
    await page.get_by_label("Budget for this job").fill("1,5")
    await click_button(page, "Allow")
    await check("consent", "cannot be sure")

    chain = await oauth.create_chain(**build_budget_parameter("900"))
    payment, action, scope = [
        await oauth.create_approval(details, chain=chain) for details in (PAYMENT | {"up_to": True}, ACTION, STEP_UP)
    ]
    await page.goto(url("/inbox"))
    await check("inbox", "Review")
    for name, approval in (("scope", scope), ("action", action), ("payment", payment)):
        await page.goto(approval["url"])
        await check(name, "left to answer")
    await click_button(page, "Approve")
    await expect(page.get_by_text("can use your approval once")).to_be_visible()
    assert_success(
        await oauth.redeem(assert_success(await oauth.poll(payment))["access_token"], PAYMENT | {"amount": "300"})
    )
    await check("redeemed", "It took 300.00")

    await oauth.create_chain()
    await page.goto(action["url"])
    await click_button(page, "Deny")
    await check("denied", "You said no")
    await page.get_by_role("link", name="Your account").click()
    await click_button(page, "Add a passkey")
    await expect(page.get_by_text("already holds one of your passkeys")).to_be_visible()

    await check("account", "Running jobs")
    await page.get_by_role("button", name="Stop this job").first.click()
    await expect(page.get_by_text("started is stopped")).to_be_visible()
    await page.goto(scope["url"])
    await click_button(page, "Deny and stop this job")
    await expect(page.get_by_text("This job is stopped")).to_be_visible()
    await page.goto(url("/account/history"))
    await check("history", "Past requests")
