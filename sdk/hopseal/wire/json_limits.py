"""Limits on untrusted JSON, checked before parsing, because a deep or large value would block the event loop."""

import json
from itertools import accumulate
from typing import Any

MAX_DEPTH = 32
MAX_VALUES = 100_000

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonLimitExceeded(ValueError):
    """JSON text exceeds a limit, or is not UTF-8."""


class JsonTooDeep(JsonLimitExceeded):
    """JSON text exceeds the limit on nesting depth."""


def parse_json(text: bytes | bytearray, *, depth: int = MAX_DEPTH, name: str = "the JSON text") -> Any:
    """Check `text` with `check_json_limits`, and parse it."""
    check_json_limits(text, depth=depth, name=name)
    return json.loads(text)


def check_json_limits(
    text: bytes | bytearray, *, depth: int = MAX_DEPTH, values: int = MAX_VALUES, name: str = "the JSON text"
) -> None:
    """Raise JsonLimitExceeded if `text` exceeds the maximum `depth` or number of `values`.

    `name` is the subject of the error message. Malformed text may pass: a parser stops at the first syntax error,
    and the limits hold up to that position.
    """
    if b"\0" in text:  # `json.loads` would decode it as UTF-16 or UTF-32, where any byte may equal a quote.
        raise JsonLimitExceeded(f"{name} is not JSON in UTF-8")  # RFC 8259 §8.1
    if len(text) <= values and text.count(b"{") + text.count(b"[") <= depth:
        return
    # Without escapes, every odd-indexed piece is the content of a string. A member has at most four quotes.
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * values + 2)
    structure = b"".join(pieces[::2])
    brackets = structure.translate(None, _NOT_BRACKETS)[: 2 * values]
    levels = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(level > depth for level in levels):
        raise JsonTooDeep(f"{name} is nested more than {depth} deep")
    value_count = sum(map(structure.count, b",[{"))
    if value_count > values:
        raise JsonLimitExceeded(f"{name} holds more than {values} values")
