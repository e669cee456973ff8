"""Which text is accepted, and that no accepted character evades a comparison."""

import json
import re
import sys
import unicodedata
from datetime import UTC, datetime

import pytest
from babel import Locale, dates, localedata, numbers
from hypothesis import given, settings
from hypothesis import strategies as st

from hopseal.wire.authorization_details import (
    Action,
    Payment,
    PrivateInput,
    build_match_key,
    parse_details,
    parse_stored_details,
)
from hopseal.wire.display_text import normalize_text, validate_display_text
from tests.support.sample_config import PAYMENT

deterministic = settings(deadline=None, derandomize=True, max_examples=300)
FORMAT_1_MODIFIERS = "[\u200c\u200d\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"


def encode_tags(text):
    return "".join(chr(0xE0000 + ord(character)) for character in text)


def build_flag(subdivision):
    return f"\N{WAVING BLACK FLAG}{encode_tags(subdivision)}\N{CANCEL TAG}"


def is_accepted(text):
    try:
        validate_display_text(text, "text", limit=300)
    except ValueError:
        return False
    return True


def build_denial_key(name, params):
    return normalize_text(build_match_key(Action(name, params)))


ORDINARY_TEXTS = {
    "Hebrew price": "\u200f\u200e-1,234.50\xa0\u200f₪",
    "Arabic percentage": "\u061c-٥٠٪\u061c",
    "Persian": "می\u200cخواهم",
    "Persian suffix on a Latin word": "PDF\u200cها",
    "leading joiner": "\u200dه",
    "Arabic number signs": "\u0601٢٠٢٦ \u06dd١٢",
    "Hebrew points": "ירושל\u05b7\u034f\u05b4ם",
    "Syriac abbreviation": "\u070fܩܛ",
    "Sinhala": "ශ්\u200dරී",
    "Malayalam": "അവന്\u200d",
    "Khmer": "ភាសា\u200bខ្មែរ",
    "Mongolian": "ᠬᠠᠷ\u180eᠠ ᠭ\u180b\u180eᠠ 2026\u180eᠤ",
    "Japanese name": "葛\U000e0100城",
    "Braille": "⠁⠃\u2800⠉",
    "hieroglyphs": "\U00013000\U00013430\U00013001",
    "Duployan": "\U0001bc02\U0001bca0\U0001bc03",
    "soft hyphens": "Do\xadnau\xaddampf\xadschiff",
    "byte order mark and word joiner": "\ufeffRoom\u206012",
    "keycaps": "1\ufe0f\u20e3#\ufe0f\u20e3*\ufe0f\u20e3",
    "joined emoji": "👩🏽\u200d❤\ufe0f\u200d💋\u200d👨🏻🏳\ufe0f\u200d⚧\ufe0f🏴\u200d☠\ufe0f",
    "subdivision flags": "".join(map(build_flag, ("gbeng", "gbsct", "gbwls"))),
}


@pytest.mark.parametrize("text", ORDINARY_TEXTS.values(), ids=ORDINARY_TEXTS)
def test_ordinary_text_is_accepted_unchanged(text):
    payment = PAYMENT | {"description": text, "payee": {"id": "1", "name": text}}
    for wire in (payment, {"type": "action", "name": text, "params": {text: text}}):
        assert parse_details(wire).to_wire() == parse_stored_details(wire).to_wire() == wire


def test_amounts_and_dates_of_every_locale_are_accepted():
    timestamp, texts = datetime(2026, 3, 4, 15, 6, tzinfo=UTC), set()
    for locale in map(Locale.parse, localedata.locale_identifiers()):
        texts |= {dates.format_datetime(timestamp, width, locale=locale) for width in ("short", "medium", "full")}
        texts |= {
            numbers.format_currency(amount, currency, locale=locale, numbering_system=system)
            for amount, currency in ((-1234.5, "ILS"), (5, "AED"), (-5, "JPY"))
            for system in ("latn", "default")
        }
    assert any("\u200f" in text for text in texts)
    assert [text for text in texts if not is_accepted(text)] == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((f"a{chr(code)}b", f"U+{code:04X}") for code in (*range(0x202A, 0x202F), *range(0x2061, 0x2070))),
        *((f"é{chr(code)}é", f"U+{code:04X}") for code in (0x1B, 0x85, 0x2028, 0x3164, 0xFFF0, 0xFFFC, 0xE0FFF)),
        *((f"a{chr(code)}b", f"U+{code:04X}") for code in (0x34F, 0x70F, 0x2800, 0x13430, 0x1BCA0, 0xFE0F, 0x180B)),
        ("Hotel" + encode_tags("pay"), "U+E0070"),
        (build_flag("secret"), "U+E0073"),
        (build_flag("gbeng")[:-1], "U+E0067"),
        (build_flag("gbeng") + encode_tags("x"), "U+E0078"),
        ("😀" + build_flag("gbeng")[1:], "U+E0067"),
        ("😀\U000e0100\U000e0101\U000e0102", "U+E0102"),
        ("Hotel\u200b\U000e0100", "U+E0100"),
        ("Hotel\u200d\ufe0f", "U+FE0F"),
        ("1\ufe0f\ufe0e\u20e3", "U+FE0E"),
        ("Hotel\u200b\u200c\u200b\u200c\u2060", "U+2060"),
        ("1\u200f00", "U+200F"),
        ("1\u200b\u061c\u200b00", "U+061C"),
        ("\u200b\u200c\u200b".join("Hotel"), "mostly of invisible"),
        *((text, "visible") for text in ("\u200b", "\u200d", "\u200f \xad", "\xa0\ufe0f")),
    ],
    ids=ascii,
)
def test_text_that_hides_or_overrides_is_rejected(text, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        Payment("1", "EUR", PAYMENT["payee"], text)


def test_every_format_character_is_rejected_or_ignored_in_comparisons():
    characters = [
        character for character in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(character) == "Cf"
    ]
    characters += ["\u034f", "\u115f", "\u17b4", "\u2065", "\u2800", *map(chr, range(0xE0000, 0xE1000))]
    accepted = [character for character in characters if is_accepted(f"é{character}é")]
    assert "\u200f" in accepted
    assert {normalize_text(f"é{character}é") for character in accepted} == {"éé"}


@pytest.mark.parametrize("character", "\xad\u061c\u0600\u180e\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ids=ascii)
def test_an_invisible_character_evades_neither_a_denial_nor_the_password_check(character):
    expected = build_denial_key("Send", {"a": "mail", "b": "x"})
    assert build_denial_key(f"Se{character}nd", {"a": f"{character}mail", "b": "x"}) == expected
    assert build_denial_key("Send", {f"{character}a": "mail", "b": "x"}) == expected
    with pytest.raises(ValueError, match="no agent may ask for a password"):
        PrivateInput({"word": f"Pass{character}word"})
    with pytest.raises(ValueError, match="differ only in invisible characters"):
        Action("Send", {"to": "a", f"to{character}": "b"})


format_1_texts = st.lists(
    st.sampled_from([*'aBnrt1 \\"ßéＡی', "é\u200c", "ی\u200d", "❤\ufe0f\u200d", "ᠠ\u180b"]), min_size=1, max_size=5
).map("".join)


@deterministic
@given(st.dictionaries(format_1_texts.filter(str.strip), format_1_texts.filter(str.strip), max_size=5))
def test_the_keys_of_format_1_details_are_unchanged(params):
    action = Action("Send", params)
    expected = json.dumps(action.to_wire(), sort_keys=True, ensure_ascii=False)
    assert build_match_key(action) == expected
    normalized = unicodedata.normalize("NFKC", re.sub(FORMAT_1_MODIFIERS, "", expected))
    assert normalize_text(expected) == "".join(normalized.casefold().split())


@pytest.mark.parametrize(
    ("stored", "expected"), [("Pass\u2065word", "Pass\ufffdword"), ("\xa0\ufe0f", "\xa0\ufffd")], ids=ascii
)
def test_hidden_text_that_format_1_stored_is_made_visible(stored, expected):
    action = parse_stored_details({"type": "action", "name": stored, "params": {stored: stored, "empty": ""}})
    assert action == Action(expected, {expected: expected, "empty": ""})
    private_input = parse_stored_details({"type": "private_input", "fields": [{"name": "a", "label": stored}]})
    assert private_input == PrivateInput({"a": expected})


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_an_action_value_may_be_an_email_body(line_break):
    body = line_break.join(["Dear Ana,", "", *["\tTwo nights in Lisbon, with breakfast."] * 50, "", "Alice", ""])
    assert parse_details({"type": "action", "name": "Send", "params": {"body": body}}).params["body"] == body


@pytest.mark.parametrize(
    ("name", "params", "reason"),
    [
        *(
            ("Send", {"body": f"a{character}b"}, f"U+{ord(character):04X}")
            for character in "\r\v\f\x1b\x85\u2028\u2029"
        ),
        ("Send", {"body": "a\n\ufe0f"}, "U+FE0F"),
        ("Send", {"body": "\r\n\t"}, "must be text"),
        ("Send", {"to\ncc": "a"}, "U+000A"),
        ("Send\tmail", {}, "U+0009"),
    ],
    ids=ascii,
)
def test_only_an_action_value_may_hold_line_breaks_and_tabs(name, params, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        Action(name, params)


def test_line_breaks_distinguish_requests_but_do_not_evade_a_denial():
    bodies = ["a b", "a\nb", "a\r\nb", "a\tb", "a\n\nb\n"]
    assert len({build_denial_key("Send", {"body": body}) for body in bodies}) == 1
    distinct_bodies = [*bodies, "a\\nb", "a\\\nb"]
    assert len({build_match_key(Action("Send", {"body": body})) for body in distinct_bodies}) == len(distinct_bodies)
