"""Derives the schema of each `authorization_details` type from its class's constructor and docstring."""

import inspect
from collections.abc import Callable

from hopseal.wire import authorization_details, money
from hopseal.wire.authorization_details import Account, Action, Budget, Payment, PrivateInput, StepUp
from openapi.generator.schema_builders import (
    DISPLAY_TEXT_PATTERN,
    Json,
    build_array,
    build_boolean,
    build_display_text,
    build_enum,
    build_object,
    build_reference,
    build_string,
)

_SCHEMAS_BY_ANNOTATION: dict[object, Json] = {
    str: build_string(matching=DISPLAY_TEXT_PATTERN),
    str | None: build_string(matching=DISPLAY_TEXT_PATTERN),
    bool: build_boolean(),
    int: {"type": "integer"},
}
_MONEY_MEMBERS = {
    "amount": build_string(
        f"A decimal above zero and below 1E+{money.MAX_INTEGER_DIGITS} that is a whole number of the currency's minor "
        "units. With a power of ten, as in 1E+3, this schema checks neither the upper bound nor the decimal places.",
        matching=money.AMOUNT_PATTERN.pattern,
        maxLength=money.MAX_AMOUNT_LENGTH,
        allOf=[{"pattern": "^[0.]*[1-9]"}],
    ),
    "currency": build_string("A current ISO 4217 code. Its exponent limits the amount's non-zero decimal places."),
}
_PAYEE_MEMBERS = {
    "id": build_string("For example an IBAN or a merchant ID.", matching="[!-~]+( [!-~]+)*", maxLength=128),
    "name": build_display_text("The requesting agent's name for the payee.", 100),
}
_FIELD_MEMBERS = {
    "name": build_string(matching=authorization_details.FIELD_NAME.pattern),
    "label": build_display_text("The field's label on the page. It must not request a password.", 100),
}
# Optional constraints that an annotation cannot express. A test checks each length against the parser.
_REFINEMENTS: dict[str, dict[str, Json]] = {
    Payment.type: {
        "payee": build_object(_PAYEE_MEMBERS, additionalProperties=False),
        "description": build_display_text("The purpose of the payment.", 300),
        "up_to": build_boolean("Any amount up to this one may be redeemed."),
    },
    Action.type: {
        "name": build_display_text("The action to perform.", 100),
        "params": {
            "type": "object",
            "maxProperties": authorization_details.MAX_PARAMS,
            "propertyNames": {"minLength": 1, "maxLength": 64},
            "additionalProperties": build_string("May be empty, and may contain tabs, LF and CRLF.", maxLength=3000),
        },
    },
    StepUp.type: {"scope": build_display_text("Space-separated scopes from the config.", 1000)},
    PrivateInput.type: {
        "fields": build_array(
            build_object(_FIELD_MEMBERS, additionalProperties=False),
            minItems=1,
            maxItems=authorization_details.MAX_FIELDS,
        )
    },
    Account.type: {
        "connection": build_display_text("A connection in the requesting agent's may_use.", 64),
        "scope": build_display_text("The third party's scopes, space-separated.", 1000),
    },
}


def build_type_schema(type_name: str, details_class: Callable[..., object]) -> Json:
    """Returns a schema with one member for each constructor parameter, which is optional if it has a default."""
    parameters = inspect.signature(details_class).parameters
    refinements = _REFINEMENTS.get(type_name, {})
    keywords: Json = {}
    if parameters.keys() >= _MONEY_MEMBERS.keys():
        refinements = _MONEY_MEMBERS | refinements
        keywords["anyOf"] = [_build_exponent_schema(exponent) for exponent in sorted(set(money.EXPONENTS.values()))]
    members: dict[str, Json] = {"type": {"const": type_name}}
    for name, parameter in parameters.items():
        key = name if parameter.default is parameter.empty else f"{name}?"
        members[key] = refinements.get(name) or _SCHEMAS_BY_ANNOTATION.get(parameter.annotation, {})
    summary = (inspect.getdoc(details_class) or "").partition("\n\n")[0].replace("\n", " ")
    return build_object(members, summary, title=type_name, additionalProperties=False, **keywords)


def _build_exponent_schema(exponent: int) -> Json:
    fraction = rf"(\.[0-9]{{1,{exponent}}}0*)?" if exponent else r"(\.0+)?"
    currencies = sorted(currency for currency in money.EXPONENTS if money.EXPONENTS[currency] == exponent)
    return {
        "properties": {
            "currency": build_enum(currencies),
            "amount": build_string(matching=f"([0-9]+{fraction}|.+[Ee].+)"),
        }
    }


SCHEMA = {
    "description": (
        "One element of authorization_details (RFC 9396). A redemption matches a payment on minor units, currency and "
        "payee.id, and an action by equality. Beyond this schema: no object repeats a member, and no text "
        "is blank or contains a character of the Unicode categories Cc, Cs, Zl or Zp, other than the tabs and line "
        "breaks of an action's values. The invisible characters that scripts and standard emoji need are accepted in "
        "short runs. Others are rejected, among them directional embeddings, overrides and isolates."
    ),
    "oneOf": [build_type_schema(name, details_class) for name, details_class in authorization_details.TYPES.items()],
}
DETAILS_ARRAY = build_array(build_reference("AuthorizationDetails"), minItems=1, maxItems=1)
BUDGET_ARRAY = build_array(build_type_schema(Budget.type, Budget), minItems=1, maxItems=1)
