"""Time-ordered IDs."""

import re

import pytest

from hopseal_broker.rules import ids
from tests.broker.rules.support import NOW


def test_an_id_is_its_millisecond_and_then_random_digits():
    first_id, second_id = ids.generate_id(NOW + 0.125), ids.generate_id(NOW + 0.125)
    assert re.fullmatch(f"{NOW}125[0-9a-f]{{19}}", first_id)
    assert ids.get_time_prefix(first_id) == f"{NOW}125"
    assert first_id != second_id


def test_an_id_takes_the_later_of_now_and_the_time_of_the_id_before_it():
    earlier_id = ids.generate_id(NOW)
    assert ids.get_time_prefix(ids.generate_id(NOW - 1, after=earlier_id)) == f"{NOW}000"
    assert ids.get_time_prefix(ids.generate_id(NOW + 1, after=earlier_id)) == f"{NOW + 1}000"


@pytest.mark.parametrize(("timestamp", "expected_bound"), [(-1, "0" * 13), (1, "0000000001000"), (2**40, "9" * 13)])
def test_a_lower_bound_has_thirteen_digits_so_that_text_order_is_time_order(timestamp, expected_bound):
    assert ids.compute_id_lower_bound(timestamp) == expected_bound
