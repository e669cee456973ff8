"""Enforcement of declared parameters and errors."""

import pytest

from hopseal_broker.errors import AlreadyRedeemed, InvalidBindingMessage, InvalidGrant, InvalidRequest
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.endpoints import receipts
from hopseal_broker.rules.parameters import DeclaredForm, Parameter, UndeclaredParameterError, index_by_name
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.processes import run_broker_command

# Bound before the autouse fixture replaces the method.
is_declared_error = EndpointDeclaration.is_declared_error


def build_form(value, **options):
    return DeclaredForm({"note": value}, index_by_name(Parameter("note", "A note.", **options)))


@pytest.mark.parametrize("method", [DeclaredForm.get, DeclaredForm.__getitem__, DeclaredForm.__contains__])
@pytest.mark.parametrize("values", [{}, {"note": "sent"}])
def test_reading_an_undeclared_parameter_raises(method, values):
    with pytest.raises(UndeclaredParameterError, match="note"):
        method(DeclaredForm(values, {}), "note")


def test_text_over_its_limit_raises_the_declared_error():
    assert build_form("four", format="display_text", max_length=4)["note"] == "four"
    with pytest.raises(InvalidRequest, match="note"):
        build_form("four", format="display_text", max_length=3).get("note")
    with pytest.raises(InvalidBindingMessage, match="note"):
        build_form("four", format="display_text", max_length=3, error_class=InvalidBindingMessage).get("note")


@pytest.mark.parametrize(
    "options",
    [{"is_forbidden": True}, {"choices": ("a",)}, {"pattern": "[a-z]"}, {"max_length": 1}, {"format": "printable"}],
)
def test_invalid_value_is_rejected_when_it_is_read(options):
    form = build_form("a\n", **options)
    assert "note" in form
    with pytest.raises(InvalidRequest, match="note"):
        form.validate_parameters("note")


def test_undeclared_error_class_status_member_and_reason_are_detected():
    assert is_declared_error(receipts.ENDPOINT, InvalidGrant("", reason="revoked"))
    for error in (
        AlreadyRedeemed(""),
        InvalidGrant("", status=403),
        InvalidGrant("", hint="x"),
        InvalidGrant("", reason="x"),
    ):
        assert not is_declared_error(receipts.ENDPOINT, error)


async def test_disabled_agent_is_accepted_only_with_a_valid_feed_request(oauth, broker):
    await run_broker_command(broker, "agent", "disable", "payments")
    assert_success(await oauth.call("payments", "/revocations"))
    assert_oauth_error(await oauth.call("payments", "/revocations", cursor="x" * 65), "invalid_client", "disabled", 401)
