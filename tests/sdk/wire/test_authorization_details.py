"""Parsing and validation of `authorization_details`."""

import json
from decimal import Decimal

import pytest

from hopseal.wire.authorization_details import (
    Account,
    Action,
    Payee,
    Payment,
    PrivateInput,
    build_match_key,
    parse_budget,
    parse_details,
)
from tests.support.sample_config import PAYMENT

PAYEE = Payee("PT50 0002", "Hotel")
ACTION = {"type": "action", "name": "Delete", "params": {"file": "a.txt", "reason": ""}}
ACCOUNT = {"type": "account", "connection": "mail", "scope": "read"}
BUDGET = {"type": "budget", "amount": "500.00", "currency": "EUR"}


def build_payment(**payee):
    return PAYMENT | {"payee": PAYMENT["payee"] | payee}


def build_private_input(*fields):
    return {"type": "private_input", "fields": [{"name": name, "label": label} for name, label in fields]}


@pytest.mark.parametrize(
    ("wire", "state"),
    [
        (PAYMENT, "USER_CONSENT_REQUIRED"),
        (PAYMENT | {"description": "Two nights", "up_to": True}, "USER_CONSENT_REQUIRED"),
        (ACTION, "USER_CONSENT_REQUIRED"),
        (build_private_input(("code", "Boarding pass code")), "USER_CONSENT_REQUIRED"),
        ({"type": "scope", "scope": "a b"}, "AUTH_REQUIRED"),
        (ACCOUNT, "AUTH_REQUIRED"),
    ],
)
def test_each_type_has_a_state_and_round_trips(wire, state):
    details = parse_details(wire)
    assert (details.to_wire(), details.state) == (wire, state)


def test_budget_and_approval_details_are_not_interchangeable():
    assert parse_budget(BUDGET).to_wire() == BUDGET
    with pytest.raises(ValueError, match="type is one of"):
        parse_details(BUDGET)
    with pytest.raises(ValueError, match="type is one of"):
        parse_budget(BUDGET | {"type": "payment"})


SIZE_LIMITS = {
    "payee.id": (128, lambda size: build_payment(id="x" * size)),
    "payee.name": (100, lambda size: build_payment(name="x" * size)),
    "description": (300, lambda size: PAYMENT | {"description": "x" * size}),
    "name": (100, lambda size: ACTION | {"name": "x" * size}),
    "params": (20, lambda size: ACTION | {"params": {str(index): "" for index in range(size)}}),
    "a name in params": (64, lambda size: ACTION | {"params": {"x" * size: ""}}),
    "a value in params": (3000, lambda size: ACTION | {"params": {"a": "x" * size}}),
    "scope": (1000, lambda size: ACCOUNT | {"scope": "x" * size}),
    "connection": (64, lambda size: ACCOUNT | {"connection": "x" * size}),
    "fields": (10, lambda size: build_private_input(*((str(index), "Label") for index in range(size)))),
    "field's name": (64, lambda size: build_private_input(("x" * size, "Label"))),
    "label": (100, lambda size: build_private_input(("name", "x" * size))),
}


@pytest.mark.parametrize("member", SIZE_LIMITS)
def test_each_member_has_a_size_limit(member):
    limit, build_details = SIZE_LIMITS[member]
    assert parse_details(build_details(limit)).to_wire() == build_details(limit)
    with pytest.raises(ValueError, match=f"{member} .* {limit}"):
        parse_details(build_details(limit + 1))


def test_details_are_limited_to_4096_bytes():
    wire = ACTION | {"params": {"a": "€" * 1000, "b": "é" * 100, "c": ""}}
    wire["params"]["c"] = "x" * (4096 - len(json.dumps(wire, ensure_ascii=False).encode()))
    assert parse_details(wire).to_wire() == wire
    with pytest.raises(ValueError, match="4096 bytes"):
        parse_details(wire | {"name": "Deleted"})


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        ([PAYMENT], "type is one of"),
        ({"type": ["payment"]}, "type is one of"),
        ({"type": "action"}, "lacks name"),
        (PAYMENT | {"max": "1"}, "unknown field 'max'"),
        (PAYMENT | {"up_to": 1}, "up_to"),
        (PAYMENT | {"payee": "Hotel"}, "payee must be an object"),
        *((build_payment(id=lookalike), "ASCII") for lookalike in ("РТ50", " PT50", "PT  50")),
        (ACTION | {"params": ["a"]}, "params must be"),
        (ACTION | {"params": {"a": 0}}, "a value in params"),
        (build_private_input(), "1 to 10"),
        (build_private_input() | {"fields": 1}, "1 to 10"),
        (build_private_input(("a", "A"), ("a", "B")), "of its own"),
        (build_private_input((["a"], "A")), "of its own"),
        *((build_private_input((name, "Label")), "field's name") for name in ("", "a.b")),
        (build_private_input(("PassWd", "Word")), "password"),
        *(
            (build_private_input(("word", label)), "password")
            for label in ("Your Pass Word", "ｐassphrase", "Passcode")
        ),
    ],
)
def test_invalid_details_are_rejected(wire, reason):
    with pytest.raises(ValueError, match=reason):
        parse_details(wire)


def test_field_name_must_be_a_string():
    with pytest.raises(ValueError, match="field's name"):
        PrivateInput({1: "One"})


def test_a_decimal_is_an_amount_in_any_notation():
    assert Payment(Decimal("4E+2"), "EUR", PAYEE).amount == "400.00"


def test_with_exact_amount_changes_only_amount_and_up_to():
    maximum_payment = Payment("500", "EUR", PAYEE, "Two nights", up_to=True)
    assert maximum_payment.with_exact_amount("400") == Payment("400", "EUR", PAYEE, "Two nights")


def test_action_is_immutable():
    params = {"file": "a.txt"}
    action = Action("Delete", params)
    params["file"] = "b.txt"
    with pytest.raises(TypeError):
        action.params["file"] = "b.txt"
    assert action.params == {"file": "a.txt"}


def test_scopes_are_a_set():
    assert Account("mail", "e d c  b a e").scope == "a b c d e"


def test_match_key_ignores_display_text_and_param_order():
    reworded = build_payment(name="Inn") | {"description": "Again"}
    assert build_match_key(parse_details(reworded)) == build_match_key(parse_details(PAYMENT))
    assert build_match_key(Action("Send", {"a": "1", "b": "2"})) == build_match_key(
        Action("Send", {"b": "2", "a": "1"})
    )
