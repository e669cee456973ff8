"""Locale-specific formatting and parsing of monetary amounts."""

import re
from functools import lru_cache

from babel import Locale, UnknownLocaleError, numbers

from hopseal.wire import money

MAX_HEADER_LENGTH = 256
MAX_LANGUAGE_RANGES = 8

_LANGUAGE_RANGE = re.compile(
    r"([a-z]{2,3}(?:-[a-z]{4})?(?:-[a-z]{2}|-[0-9]{3})?)(?:-[a-z0-9-]+)?(?:;q=([01](?:\.[0-9]{0,3})?))?"
)
_SEPARATOR_NAMES = {".": "point", ",": "comma"}


class AmountFormat:
    """A locale's separators and group sizes. Digits are always ASCII, because the pages are in English."""

    def __init__(self, locale: Locale) -> None:
        decimal_separator = numbers.get_decimal_symbol(locale)
        # The Arabic decimal separator looks like the comma that the same locales use between groups.
        self._decimal_separator = decimal_separator if decimal_separator in _SEPARATOR_NAMES else "."
        self._group_separator = numbers.get_group_symbol(locale)
        self._group_sizes: tuple[int, int] = locale.decimal_formats[None].grouping

    def format_amount(self, units: int, currency: str) -> str:
        """Babel's formatter is not used: it drops apostrophes that separate groups, and would round IQD or RSD."""
        integer, _, fraction = money.format_amount(units, currency).partition(".")
        groups = self._split_groups(integer)
        if fraction:
            return f"{self._group_separator.join(groups)}{self._decimal_separator}{fraction}"
        # Among English words, "5.000 JPY" would read as five yen.
        return self._group_separator.replace(".", "\N{NARROW NO-BREAK SPACE}").join(groups)

    def _split_groups(self, digits: str) -> list[str]:
        """UTS 35, part 3, §3.2: the last group has the primary size, and all others the secondary size."""
        size, secondary_size = self._group_sizes
        groups: list[str] = []
        while digits:
            groups.insert(0, digits[-size:])
            digits, size = digits[:-size], secondary_size
        return groups

    def get_decimals_warning(self, currency: str) -> str | None:
        """Returns a warning if `currency` has three decimals, which can be misread as a thousands group."""
        if money.EXPONENTS[currency] != 3:
            return None
        return f"{currency} has 3 decimals, after the {_SEPARATOR_NAMES[self._decimal_separator]}."

    def format_for_input(self, units: int, currency: str) -> str:
        """Formats `units` without grouping, as `parse_amount` expects."""
        return money.format_amount(units, currency).replace(".", self._decimal_separator)

    def describe_input_format(self, currency: str) -> str:
        if not (exponent := money.EXPONENTS[currency]):
            return "Use digits only, with no separators."
        separator_name = _SEPARATOR_NAMES[self._decimal_separator]
        return f"Use digits, with a {separator_name} before at most {exponent} decimals, and no other separator."

    def parse_amount(self, text: str, currency: str) -> int:
        """Returns minor units. Grouping is rejected: one locale's group separator is another's decimal separator."""
        exponent = money.EXPONENTS[currency]
        fraction = f"(?:{re.escape(self._decimal_separator)}([0-9]{{1,{exponent}}}))?" if exponent else "()"
        if not (match := re.fullmatch(f"([0-9]{{1,14}}){fraction}", text.strip())):
            raise ValueError(f"Hopseal cannot be sure what that amount means. {self.describe_input_format(currency)}")
        return int(match[1] + (match[2] or "").ljust(exponent, "0"))


ENGLISH = AmountFormat(Locale("en"))


def select_amount_format(accept_language: str) -> AmountFormat:
    """Selects a format by Accept-Language (RFC 9110 §12.5.4), ignoring malformed and unknown ranges."""
    ranges = accept_language[:MAX_HEADER_LENGTH].lower().replace(" ", "").split(",")
    matches = filter(None, map(_LANGUAGE_RANGE.fullmatch, ranges))
    preferences = [(float(match[2] or 1), match[1]) for match in matches]
    preferences.sort(key=lambda preference: -preference[0])
    for weight, tag in preferences[:MAX_LANGUAGE_RANGES]:
        if not weight:
            continue
        language = tag.partition("-")[0]
        if amount_format := _find_format(tag) or _find_format(language):
            return amount_format
    return ENGLISH


@lru_cache(maxsize=256)
def _find_format(tag: str) -> AmountFormat | None:
    try:
        locale = Locale.parse(tag, sep="-")
    except ValueError, UnknownLocaleError:
        return None
    return AmountFormat(locale)
