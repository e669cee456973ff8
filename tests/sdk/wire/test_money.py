"""Parsing and formatting of amounts."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopseal.wire import money
from hopseal.wire.authorization_details import Budget, Payment, parse_budget, parse_details
from tests.support.sample_config import PAYMENT


@pytest.mark.parametrize(
    ("amount", "currency", "units", "formatted"),
    [
        ("1", "JPY", 1, "1"),
        ("0.01", "EUR", 1, "0.01"),
        ("412.5", "EUR", 41250, "412.50"),
        ("1", "KWD", 1000, "1.000"),
        ("99999999999999.9999", "CLF", 10**18 - 1, "99999999999999.9999"),
    ],
)
def test_amount_is_parsed_and_formatted_in_minor_units(amount, currency, units, formatted):
    assert money.parse_minor_units(amount, currency) == units
    assert money.format_amount(units, currency) == formatted


@pytest.mark.parametrize(
    ("amount", "currency", "reason"),
    [
        *(("1", currency, "ISO 4217") for currency in ("eur", "XAU", ["EUR"])),
        (1.5, "EUR", "not float"),
        *((amount, "EUR", "positive decimal") for amount in ("-1", "01", "1.", ".5", "1.٣", "1\n", "1" + "0" * 14)),
        *((amount, "EUR", "positive decimal") for amount in ("12e3", "1E+", "E+3", "1E+1.5", "1E+٣", "1_000")),
        ("1.0010", "EUR", "decimal places"),
        ("1.10", "JPY", "decimal places"),
        ("0.00", "EUR", "zero"),
        ("0E+3", "EUR", "zero"),
        ("1E+" + "9" * 90, "EUR", "too large"),
        ("1E-" + "9" * 90, "EUR", "decimal places"),
        ("1." + "0" * 99, "EUR", "100 characters"),
    ],
)
def test_invalid_amount_is_rejected(amount, currency, reason):
    with pytest.raises(ValueError, match=reason):
        money.parse_minor_units(amount, currency)


@pytest.mark.parametrize(
    ("amount", "currency", "expected"),
    [
        (Decimal("100.00") * Decimal("1.23"), "EUR", "123.00"),
        (Decimal("1500.00"), "JPY", "1500"),
        (Decimal("1E+3"), "EUR", "1000.00"),
        (Decimal("9.999999999999999E+13"), "EUR", "99999999999999.99"),
        (Decimal("0.0010000"), "KWD", "0.001"),
    ],
)
def test_an_exact_amount_is_accepted_in_every_form(amount, currency, expected):
    fields = {"amount": str(amount), "currency": currency}
    for parsed in (
        Payment(amount, currency, PAYMENT["payee"]),
        Payment("1", currency, PAYMENT["payee"]).with_exact_amount(amount),
        Budget(amount, currency),
        parse_details(PAYMENT | fields),
        parse_budget({"type": "budget", **fields}),
    ):
        assert parsed.to_wire()["amount"] == expected


@pytest.mark.parametrize(
    ("amount", "reason"),
    [
        (Decimal("19.99") * Decimal("1.23"), "decimal places: EUR has 2"),
        (Decimal.from_float(0.1), "decimal places"),
        (Decimal("1." + "0" * 40 + "1"), "decimal places"),  # The default context would round it to 1.
        (Decimal("1E-999999999999"), "decimal places"),
        (Decimal("1E+999999999999"), "too large"),
        (Decimal("1E+14"), "too large"),
        *((Decimal(text), "positive decimal") for text in ("NaN", "sNaN", "Infinity", "-1", "-0")),
    ],
)
def test_an_inexact_or_out_of_range_decimal_is_rejected(amount, reason):
    with pytest.raises(ValueError, match=reason):
        Budget(amount, "EUR")


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.from_regex(r"[1-9][01]{0,13}(\.[01]{1,6})?([Ee][+-][01]?[0-9])?", fullmatch=True),
    st.sampled_from(["JPY", "EUR", "KWD", "CLF"]),
)
def test_an_amount_is_accepted_if_and_only_if_it_is_exact_and_in_range(amount, currency):
    expected = Fraction(amount) * 10 ** money.EXPONENTS[currency]
    if expected.is_integer() and Fraction(amount) < 10**14:
        assert money.parse_minor_units(amount, currency) == expected
    else:
        with pytest.raises(ValueError, match="too large" if expected.is_integer() else "decimal places"):
            money.parse_minor_units(amount, currency)
