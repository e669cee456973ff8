"""Boundary values of the signing key schedule."""

import pytest

from hopseal_broker.rules import key_rotation

HOUR = 3600
DAY = 86400


@pytest.mark.parametrize(("offset_seconds", "is_due"), [(-1, False), (0, True), (1, True)])
def test_the_next_key_is_due_an_hour_before_the_rotation_period_ends(offset_seconds, is_due):
    assert key_rotation.is_rotation_due([0, 50, 100], days=90, now=100 + 90 * DAY - HOUR + offset_seconds) is is_due


@pytest.mark.parametrize(
    ("now", "expected_states"),
    [
        (99, "signing next next"),  # A clock that is behind.
        (199, "signing next next"),
        (200, "verifying signing next"),
        (300, "verifying verifying signing"),
        (199 + 30 * DAY, "verifying verifying signing"),
        (200 + 30 * DAY, "retired verifying signing"),
        (301 + 30 * DAY, "retired retired signing"),
    ],
)
def test_one_key_signs_and_the_one_it_replaced_verifies_for_as_long_as_a_chain_may_last(now, expected_states):
    assert key_rotation.compute_key_states([100, 200, 300], now=now) == expected_states.split()
