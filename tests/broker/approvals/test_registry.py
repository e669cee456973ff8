"""Every `authorization_details` type has a handler and a template."""

from importlib.resources import files

import pytest

from hopseal.wire.authorization_details import TYPES, parse_details
from hopseal_broker.approvals.registry import HANDLER_CLASSES, create_handler
from tests.broker.rules.support import POLICY


def test_registry_matches_the_wire_types():
    assert {name: handler_class.details_class for name, handler_class in HANDLER_CLASSES.items()} == TYPES


@pytest.mark.parametrize("type_name", TYPES)
def test_type_has_a_template_and_a_valid_sample(type_name):
    assert (files("hopseal_broker") / f"pages/templates/details/{type_name}.html").is_file()
    sample = HANDLER_CLASSES[type_name].build_sample(POLICY, "travel")
    assert parse_details(sample.to_wire()) == sample
    handler = create_handler(sample)
    handler.validate_request(POLICY, "travel")
    assert handler.validate_redemption(sample) == sample
    assert handler.format_summary().isprintable()
