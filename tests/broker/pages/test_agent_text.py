"""Rendering of agent-supplied values: invisible characters, multiple lines and non-canonical amounts."""

import pytest
from playwright.async_api import expect

from tests.broker.pages.support import ACTION, allow_all_approval_types, build_budget_parameter, get_page_text
from tests.support.browser import click_button, enrol
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims

pytestmark = allow_all_approval_types

BODY_LINES = [
    "Dear Ana,",
    "",
    "Please confirm two nights from 4 March, with breakfast.",
    "\tRoom:\t12",
    "מחיר: \u200f1,234.50\xa0\u200f₪",
    "</bdi></li></ol>",
    "bcc",
    "nobody@example.com",
]
EMAIL = {"type": "action", "name": "Send mail", "params": {"body": "\r\n".join(BODY_LINES), "to": "ana@example.com"}}
# The element's digits, in the order in which they are drawn from left to right.
READ_DIGITS_SCRIPT = """element => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range(), digits = [];
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(/[0-9]/g)) {
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + 1);
      digits.push([range.getBoundingClientRect().left, match[0]]);
    }
  }
  return digits.sort((a, b) => a[0] - b[0]).map(([, digit]) => digit).join("");
}"""


async def test_a_multiline_value_stays_in_one_numbered_frame(broker, oauth, page, check):
    await enrol(page, broker)
    approval = await oauth.create_approval(EMAIL)
    await page.goto(approval["url"])
    await check("multiline-action", "One value, 8 lines")
    assert await page.locator(".param dt").all_text_contents() == ["body", "to"]
    lines = page.locator(".param .value li .written")
    assert await lines.all_text_contents() == BODY_LINES
    frame = await page.locator(".value.lines").bounding_box()
    name = await page.locator(".param dt").last.bounding_box()
    for line in await lines.all():
        box = await line.bounding_box()
        assert box["height"] > 10
        assert box["x"] > name["x"] + 30
        assert frame["y"] < box["y"] < box["y"] + box["height"] < frame["y"] + frame["height"] < name["y"]
    await click_button(page, "Approve")
    await expect(page.get_by_text("can use your approval once")).to_be_visible()
    token = assert_success(await oauth.poll(approval))["access_token"]
    changed = EMAIL | {"params": EMAIL["params"] | {"body": "\n".join(BODY_LINES)}}
    assert_oauth_error(await oauth.redeem(token, changed), "invalid_authorization_details", "approved")
    assert decode_claims(assert_success(await oauth.redeem(token, EMAIL))["receipt"])["redeemed"] == EMAIL


async def test_directional_marks_do_not_reorder_digits(broker, oauth, page):
    values = ["\u200f12 34 56", "\u061c12-34-56", "to \u200f12\u200f.\u200f34 \u200f56", "\u200e12\u200e34 56"]
    await enrol(page, broker)
    await page.goto((await oauth.create_approval(ACTION | {"params": dict(zip("abcd", values, strict=True))}))["url"])
    elements = page.locator(".value .written")
    assert await elements.all_text_contents() == values
    assert [await element.evaluate(READ_DIGITS_SCRIPT) for element in await elements.all()] == ["123456"] * len(values)


async def test_directional_marks_are_removed_from_user_name(oidc_login_settings, anonymous_client, sign_in_at_provider):
    await sign_in_at_provider(anonymous_client, name="\u200fAlice\u061c")
    assert "Your account: Alice (Corp)" in await get_page_text(anonymous_client, "/inbox")


@pytest.mark.both_databases
async def test_a_denial_covers_other_line_breaks_and_invisible_characters(oauth, alice):
    chain = await oauth.create_chain()
    await alice.deny((await oauth.create_approval(EMAIL, chain=chain))["url"])
    params = {"\u200bbody": "\n\n".join(BODY_LINES), "to": "ana@exam\xadple.com"}
    assert_oauth_error(
        await oauth.request_approval(chain["payments"], EMAIL | {"params": params}), "access_denied", "denied"
    )


async def test_an_amount_is_shown_and_signed_in_its_canonical_form(oauth, alice):
    chain = await oauth.create_chain(**build_budget_parameter("1E+3"))
    approval = await oauth.create_approval(PAYMENT | {"amount": "123.0000"}, chain=chain)
    assert "877.00 EUR is left of this job's 1,000.00 EUR budget" in await get_page_text(alice, approval["url"])
    await alice.approve(approval["url"])
    response = await oauth.redeem(
        assert_success(await oauth.poll(approval))["access_token"], PAYMENT | {"amount": "1.23E+2"}
    )
    receipt = decode_claims(assert_success(response)["receipt"])
    assert receipt["details"]["amount"] == receipt["redeemed"]["amount"] == "123.00"
