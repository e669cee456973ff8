"""The limits are checked on the text, and agree with the parsed value."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopseal.wire import json_limits

text = st.text('"\\[]{},:\0é', max_size=6)
trees = st.recursive(
    text | st.integers() | st.none(),
    lambda inner: st.lists(inner, min_size=1, max_size=4) | st.dictionaries(text, inner, min_size=1, max_size=4),
)


def measure_depth_and_count(value):
    if not isinstance(value, dict | list):
        return 0, 0
    depths, counts = zip(
        *map(measure_depth_and_count, value.values() if isinstance(value, dict) else value), strict=True
    )
    return max(depths) + 1, sum(counts) + len(value)


@settings(max_examples=300, derandomize=True, database=None)
@given(st.lists(trees, min_size=1, max_size=3), st.sampled_from([None, 1]))
def test_limits_are_exact_for_any_string_content(value, indent):
    encoded, (depth, values) = (
        json.dumps(value, indent=indent, ensure_ascii=False).encode(),
        measure_depth_and_count(value),
    )
    json_limits.check_json_limits(encoded, depth=depth, values=values)
    with pytest.raises(json_limits.JsonLimitExceeded, match="nested"):
        json_limits.check_json_limits(encoded, depth=depth - 1, values=values)
    with pytest.raises(json_limits.JsonLimitExceeded, match="values"):
        json_limits.check_json_limits(encoded, depth=depth, values=values - 1)


@pytest.mark.parametrize(
    ("encoded", "reason"),
    [
        (b"[" * 33, "nested"),
        (b'{"a":' + b"[" * 32 + b"]" * 32 + b',"a":1}', "nested"),
        (b"[" + b"0," * 100_001, "values"),
        (b"[" + b'"",' * 300_000, "values"),
        ("[]".encode("utf-16"), "UTF-8"),
    ],
    ids=["unclosed", "under a repeated name", "unfinished", "strings", "UTF-16"],
)
def test_limits_apply_to_malformed_json_and_duplicate_members(encoded, reason):
    with pytest.raises(json_limits.JsonLimitExceeded, match=reason):
        json_limits.parse_json(encoded)
