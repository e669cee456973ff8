"""Text that an agent writes and a user reads.

Scripts and emoji need some invisible characters. Those are accepted in bounded numbers, and comparisons ignore them.
"""

import re
import unicodedata

# The constants down to _PROHIBITED are the contents of character classes. Together they cover the category Cf and the
# property Default_Ignorable_Code_Point (UAX #44) of Unicode 17.
_JOINERS = "\u200c\u200d"
# Stored fingerprints depend on this set: see `normalize_text` and `build_sort_key`.
_MODIFIERS = f"{_JOINERS}\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef"
_CONTEXT_FREE = (
    "\u00ad\u200b\u2060\ufeff"  # Line break hints: soft hyphen, zero width space, and the two word joiners.
    "\u061c\u200e\u200f"  # The implicit directional marks (UAX #9 §2.6), which open no embedding.
    "\u180e"  # The Mongolian vowel separator.
    "\u0600-\u0605\u06dd\u0890\u0891\u08e2\U000110bd\U000110cd"  # Arabic and Kaithi signs that span a number.
)
_CONTEXT_BOUND = "\u034f\u070f\u2800\U00013430-\U0001343f\U0001bca0-\U0001bca3\U000e0020-\U000e007f"
# Unassigned or placeholder characters that render as nothing. Format 1 may hold them: see `reveal_hidden_text`.
_RESERVED = (
    "\u2065\ufff0-\ufff8\ufffc\U0001d159\U000e0000\U000e0002-\U000e001f\U000e0080-\U000e00ff\U000e01f0-\U000e0fff"
)
_PROHIBITED = (
    "\u202a-\u202e\u2066-\u2069"  # Directional embeddings, overrides and isolates (UAX #9 §2.1 to §2.5).
    "\u115f\u1160\u17b4\u17b5\u3164\uffa0"  # Hangul fillers and Khmer inherent vowels.
    "\u2061-\u2064\u206a-\u206f\ufff9-\ufffb\U0001d173-\U0001d17a\U000e0001"  # Markup, and deprecated controls.
)

# Controls, lone surrogates, and line and paragraph separators.
_PROHIBITED_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_MAX_RUN_LENGTH = 4  # CLDR's own text has runs of 3.
_MAX_EXCESS_COUNT = 2  # A short amount in a right-to-left locale has about as many marks as visible characters.

# RGI_Emoji_Tag_Sequence (UTS #51): England, Scotland and Wales. Other tags would be ASCII text that nobody sees.
_FLAG_TAGS = "|".join(
    "".join(chr(0xE0000 + ord(letter)) for letter in subdivision) for subdivision in ("gbeng", "gbsct", "gbwls")
)
_VALID_IN_CONTEXT = re.compile(
    "|".join(
        (
            f"(?<=\N{WAVING BLACK FLAG})(?:{_FLAG_TAGS})\N{CANCEL TAG}",
            "(?<=[0-9#*])[\ufe0e\ufe0f]",  # Keycaps (UTS #51 ED-14c), the only emoji with an ASCII base.
            f"(?<=[^\0-\x7f])[{_MODIFIERS}]{{1,2}}",
            "\u034f(?=[^\0-\x7f])",  # The combining grapheme joiner, which orders Hebrew points.
            "[\u180b-\u180d\u180f](?=[\u1820-\u18aa])",  # CLDR's Mongolian dates have a selector that starts a word.
            "\u070f(?=[\u0710-\u074f])",  # The Syriac abbreviation mark.
            "(?<=[\u2801-\u28ff])\u2800",  # The space between Braille words.
            "(?<=[\U00013000-\U000143ff])[\U00013430-\U0001343f]{1,3}",  # The layout of Egyptian hieroglyphs.
            "(?<=[\U0001bc00-\U0001bc9f])[\U0001bca0-\U0001bca3]",  # The layout of Duployan shorthand.
        )
    )
)
_VALID_ANYWHERE = re.compile(f"[{_JOINERS}{_CONTEXT_FREE}]")
_INVISIBLE_RUN = re.compile(f"[{_MODIFIERS}{_CONTEXT_FREE}{_CONTEXT_BOUND}{_RESERVED}{_PROHIBITED}]+")
_IGNORED = re.compile(f"[{_MODIFIERS}{_CONTEXT_FREE}{_CONTEXT_BOUND}]")
# Right-to-left marks between the digits of 100 would display it as 001.
_MARK_INSIDE_NUMBER = re.compile(rf"\d{_IGNORED.pattern}*([\u061c\u200f]){_IGNORED.pattern}*\d")
_LINE_BREAK_OR_TAB = re.compile(r"\r?\n|\t")


def validate_display_text(value: object, name: str, *, limit: int, multiline: bool = False) -> str:
    """Return `value` unchanged. Raise ValueError if it is blank, too long, or could hide or override text.

    It must be one line, unless `multiline` permits LF, CRLF and tabs. Like any right-to-left letter, an accepted
    directional mark affects its neighbours, so whatever displays the text must isolate or escape it.
    """
    if not isinstance(value, str) or len(value) > limit or not value.strip():
        raise ValueError(f"{name} must be text of 1 to {limit} characters")
    text = _LINE_BREAK_OR_TAB.sub(" ", value) if multiline else value
    character = _find_invalid_character(text)
    if character:
        raise ValueError(f"{name} must not hold the control or formatting character U+{ord(character):04X}")
    if _is_blank(text):
        raise ValueError(f"{name} must be text of 1 to {limit} characters, at least one of them visible")
    if _count_unattached_characters(text) > len(_INVISIBLE_RUN.sub("", text)) + _MAX_EXCESS_COUNT:
        raise ValueError(f"{name} must not consist mostly of invisible formatting characters")
    return value


def normalize_text(text: str) -> str:
    """Return a comparison key that ignores case, whitespace, Unicode normalization form and invisible characters.

    Fingerprints of the result are stored, so it must never change for text that a release has accepted.
    """
    return "".join(unicodedata.normalize("NFKC", _IGNORED.sub("", text)).casefold().split())


def build_sort_key(text: str) -> str:
    """Return `text` without the invisible characters that format 1 rejected, which preserves its stored orderings."""
    text = re.sub(f"[{_CONTEXT_FREE}{_CONTEXT_BOUND}]", "", text)
    return re.sub(f"([^\0-\x7f{_MODIFIERS}][{_MODIFIERS}]{{0,2}})|[{_MODIFIERS}]", r"\1", text)


def reveal_hidden_text(text: str) -> str:
    """Substitute U+FFFD for the invisible characters that format 1 accepted and `validate_display_text` rejects."""
    if _is_blank(text):
        return _INVISIBLE_RUN.sub("\N{REPLACEMENT CHARACTER}", text)
    return re.sub(f"[{_RESERVED}]", "\N{REPLACEMENT CHARACTER}", text)


def _is_blank(text: str) -> bool:
    return not _INVISIBLE_RUN.sub("", text).strip()


def _find_invalid_character(text: str) -> str | None:
    for character in text:
        category = unicodedata.category(character)
        # A format character that a later Unicode version adds is rejected until it is classified above.
        if category in _PROHIBITED_CATEGORIES or (category == "Cf" and not _INVISIBLE_RUN.match(character)):
            return character
    for run in _INVISIBLE_RUN.finditer(text):
        for index, character in enumerate(_get_unattached_part(run)):
            if index >= _MAX_RUN_LENGTH or not _VALID_ANYWHERE.match(character):
                return character
    match = _MARK_INSIDE_NUMBER.search(text)
    return match[1] if match else None


def _count_unattached_characters(text: str) -> int:
    return sum(len(_get_unattached_part(run)) for run in _INVISIBLE_RUN.finditer(text))


def _get_unattached_part(run: re.Match[str]) -> str:
    """Return a run of invisible characters without the prefix that an adjacent visible character makes valid."""
    attached = _VALID_IN_CONTEXT.match(run.string, run.start())
    start_index = attached.end() if attached else run.start()
    return run.string[start_index : run.end()]
