"""The body and headers of an error response, and the sanitization of untrusted text."""

import pytest

from hopseal_broker.errors import InvalidRequest, SlowDown, sanitize_for_message


def test_the_error_body_omits_characters_that_oauth_forbids():
    body = SlowDown('a "b" c\\d', reason="too_many_asks").build_body()
    assert body == {"error": "slow_down", "error_description": "a 'b' c/d", "reason": "too_many_asks"}


def test_str_returns_the_description():
    assert str(InvalidRequest("Why.")) == "Why."


@pytest.mark.parametrize(
    ("status", "members", "headers"),
    [
        (429, {}, {"Retry-After": "1"}),
        (503, {}, {"Retry-After": "1"}),
        (429, {"reason": "too_many_asks", "retry_after": 1800}, {"Retry-After": "1800"}),
        (400, {"reason": "over_budget"}, {}),
    ],
)
def test_only_429_and_503_have_retry_after(status, members, headers):
    assert InvalidRequest("Why.", status=status, **members).build_headers() == headers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:p@ss@host/path", "https://...@host/path"),
        ("https://host/a@b?code=secret", "https://host/a@b?..."),
        ("x" * 42, "x" * 42),
        ("x-" * 21 + "_", "..."),
        ("a " * 40, "a " * 40),
        ("a " * 40 + "b", "a " * 38 + "a..."),
        ("é\n", r"\xe9\n"),
    ],
)
def test_untrusted_text_is_quoted_truncated_escaped_and_redacted(text, expected):
    assert sanitize_for_message(text) == f"'{expected}'"
