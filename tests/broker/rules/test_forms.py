"""Form parsing, including `authorization_details`."""

import json
from urllib.parse import urlencode

import pytest

from hopseal.wire.authorization_details import Action
from hopseal_broker.rules.authorization_details import read_budget, read_details
from hopseal_broker.rules.forms import Form
from tests.broker.rules.support import expect_oauth_error

ACTION = json.dumps({"type": "action", "name": "Delete"})


def encode_parameters(count):
    return "&".join(f"p{number}=1" for number in range(count)).encode()


def build_details_form(text):
    return Form(urlencode({"authorization_details": text}).encode())


def test_a_parameter_without_a_value_counts_as_omitted():
    form = Form(b"a=&a=caf%C3%A9+noir&b=")
    assert form == {"a": "café noir"}
    assert form.get("b") is None
    with expect_oauth_error("invalid_request", "b is missing"):
        form["b"]


def test_a_form_has_at_most_64_parameters():
    assert len(Form(encode_parameters(64))) == 64
    with expect_oauth_error("invalid_request", "at most 64"):
        Form(encode_parameters(65))


@pytest.mark.parametrize("encoded", [b"a=\xff", b"a=%ff"])
def test_a_form_is_utf_8(encoded):
    with expect_oauth_error("invalid_request", "UTF-8"):
        Form(encoded)


@pytest.mark.parametrize(
    ("name", "code"), [("scope", "invalid_request"), ("resource", "invalid_target"), ("audience", "invalid_target")]
)
def test_a_repeated_parameter_is_rejected(name, code):
    with expect_oauth_error(code, "more than once"):
        Form(f"{name}=a&{name}=a".encode())


def test_details_have_at_most_16384_characters():
    assert read_details(build_details_form(f"[{ACTION}]".ljust(16_384))) == Action("Delete")
    with expect_oauth_error("invalid_authorization_details", "longer than"):
        read_details(build_details_form(f"[{ACTION}]".ljust(16_385)))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[", "not JSON"),
        ("[]", "array of one"),
        (f"[{ACTION}, {ACTION}]", "array of one"),
        ('{"type": "action"}', "array of one"),
        ('[{"type": "action", "name": "Keep", "name": "Delete"}]', "repeats"),
        ('[{"type": "action"}]', "lacks name"),
        pytest.param("[" * 16_000, "nested", id="deep"),
        pytest.param("[\0]", "not JSON", id="NUL"),
    ],
)
def test_details_must_be_a_json_array_of_one_unambiguous_object(text, reason):
    with expect_oauth_error("invalid_authorization_details", reason):
        read_details(build_details_form(text))


def test_a_chain_starts_with_a_budget_or_with_no_details():
    assert read_budget({}) is None
    with expect_oauth_error("invalid_authorization_details", "budget"):
        read_budget(build_details_form(f"[{ACTION}]"))
