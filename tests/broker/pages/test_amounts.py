import re

import pytest
from babel import Locale, localedata, numbers

from hopseal_broker.pages.rendering.amount_format import AmountFormat, select_amount_format
from tests.broker.pages.support import build_budget_parameter, get_page_text, open_event_stream
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import PAYMENT


@pytest.mark.parametrize(
    ("language", "currency", "expected"),
    [
        ("en-US", "EUR", "12,345.67"),
        ("de-DE,en;q=0.5", "EUR", "12.345,67"),
        ("en;q=0.1, de;q=0.9", "EUR", "12.345,67"),
        ("de;q=0", "EUR", "12,345.67"),
        ("zz, de-ZZ", "EUR", "12.345,67"),
        ("en", "JPY", "1,234,567"),
        ("de", "JPY", "1\u202f234\u202f567"),
        ("en-IN", "JPY", "12,34,567"),
        ("en", "KWD", "1,234.567"),
        ("en", "IQD", "1,234.567"),
        ("de-CH", "CHF", "12'345.67"),
        ("de-CH", "VND", "1'234'567"),
        ("fr-CH", "CHF", "12'345,67"),
        ("bgn", "EUR", "12\u060c345.67"),
        ("tok", "JPY", "1\xa023\xa045\xa067"),
        ("ar-EG", "EUR", "12,345.67"),
        *[(header, "EUR", "12,345.67") for header in ("", "*", "../de", "de;q=nan", "und", "\0é", "x," * 5000)],
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_amount_uses_locale_separators_and_ascii_digits(language, currency, expected):
    assert select_amount_format(language).format_amount(1234567, currency) == expected


def test_every_locale_groups_digits_unambiguously():
    groups_by_sizes = {(3, 3): "1 500 000 000", (3, 2): "1 50 00 00 000", (2, 2): "15 00 00 00 00"}
    for identifier in localedata.locale_identifiers():
        locale = Locale.parse(identifier)
        amount_format, separator = AmountFormat(locale), numbers.get_group_symbol(locale)
        groups = groups_by_sizes.get(locale.decimal_formats[None].grouping, "1500000000").split()
        match = re.fullmatch(r"(.+)([.,])25", amount_format.format_amount(150_000_000_025, "CHF"))
        assert match[1] == separator.join(groups), identifier
        assert match[2] != separator, identifier
        assert amount_format.format_amount(1_500_000_000, "VND") == separator.replace(".", "\u202f").join(groups), (
            identifier
        )
        assert amount_format.parse_amount(amount_format.format_for_input(1_234_567, "KWD"), "KWD") == 1_234_567, (
            identifier
        )


@pytest.mark.parametrize(
    ("language", "text", "currency", "units"),
    [("en", " 1.5 ", "EUR", 150), ("de", "1,5", "EUR", 150), ("de", "1234", "JPY", 1234), ("en", "1.234", "KWD", 1234)],
)
def test_entered_amount_is_parsed(language, text, currency, units):
    assert select_amount_format(language).parse_amount(text, currency) == units


@pytest.mark.parametrize(
    ("language", "text", "currency"),
    [
        *[("en", text, "EUR") for text in ("1.234", "1,234", "1,5", "1 234", "", "-1", "1e2", "\u0663")],
        *[("de", text, "EUR") for text in ("1.234", "1,234", "1.5")],
        ("de", "1.234", "KWD"),
        ("en", "1.0", "JPY"),
    ],
)
def test_ambiguous_amount_is_rejected(language, text, currency):
    with pytest.raises(ValueError, match="cannot be sure"):
        select_amount_format(language).parse_amount(text, currency)


async def test_pages_and_streams_use_accept_language(oauth, alice):
    alice.http.headers["Accept-Language"] = "de"
    url = (await oauth.create_approval(PAYMENT | {"amount": "1.234", "currency": "KWD"}))["url"]
    assert "1,234 KWD KWD has 3 decimals, after the comma." in await get_page_text(alice, url)
    for events in ("/inbox/events", f"{url}/events"):
        async with open_event_stream(alice, events) as read_event:
            assert "1,234 <abbr" in (await read_event())[1]["html"]


async def test_a_budget_can_be_lowered_and_never_raised(oauth, alice):
    url = oauth.build_authorize_url(**build_budget_parameter("900"))
    for text, reason in (("900.01", "not raise it above 900.00 EUR"), ("0", "more than zero"), ("1,5", "a point")):
        response = await alice.http.post(
            url.replace("/authorize", "/consent"),
            data={"principal": "corp|alice", "decision": "allow", "budget": text},
        )
        assert (response.status_code, reason in response.text) == (400, True)
    hop = assert_success(await oauth.exchange_code(await alice.allow(url, budget="500")))["access_token"]
    for caller, callee in (("travel", "booking"), ("booking", "payments")):
        hop = assert_success(await oauth.exchange(caller, hop, callee))["access_token"]
    approval = await oauth.create_approval(chain={"payments": hop})
    assert "87.50 EUR is left of this job's 500.00 EUR budget" in await get_page_text(alice, approval["url"])
    assert_oauth_error(await oauth.request_approval(hop), "invalid_authorization_details", "87.50 EUR left")
