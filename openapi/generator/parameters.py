"""Converts the broker's parameter declarations to JSON Schema."""

from collections.abc import Mapping

from hopseal.wire import dpop, jose
from hopseal_broker.oauth import long_polling
from hopseal_broker.rules.parameters import Parameter
from hopseal_broker.rules.policy import ID_PATTERN
from openapi.generator import details, examples
from openapi.generator.schema_builders import DISPLAY_TEXT_PATTERN, JWT_PATTERN, Json, build_string

_KEYWORDS_BY_FORMAT: dict[str, Json] = {
    "display_text": {"matching": DISPLAY_TEXT_PATTERN},
    "url": {"format": "uri"},
    "agent_id": {"matching": ID_PATTERN},
    "jwt": {"matching": JWT_PATTERN},
    "details": {"contentMediaType": "application/json", "contentSchema": details.DETAILS_ARRAY},
    "budget": {"contentMediaType": "application/json", "contentSchema": details.BUDGET_ARRAY},
}

DPOP_HEADER = Parameter(
    "DPoP",
    "A DPoP proof (RFC 9449) with htm POST and this endpoint's URL as htu. It is single-use. Its key may differ from "
    f"the registered one, and its iat may be {dpop.MAX_AGE} s behind or {jose.CLOCK_LEAD} s ahead.",
    format="jwt",
)
PREFER_HEADER = Parameter(
    "Prefer",
    "wait=N delays the response until there is an update, "
    f"for at most N or {long_polling.MAX_WAIT_SECONDS} s (RFC 7240).",
)


def build_parameter_schema(parameter: Parameter) -> Json:
    if parameter.is_forbidden:
        return {"description": f"Rejected. {parameter.description}", "not": {}}
    keywords: Json = {
        "matching": parameter.pattern,
        "enum": list(parameter.choices),
        "maxLength": parameter.max_length,
        **_KEYWORDS_BY_FORMAT.get(parameter.format, {}),
        "examples": examples.list_parameter_examples(parameter),
    }
    return build_string(parameter.description, **{name: value for name, value in keywords.items() if value})


def build_form_schema(parameters: Mapping[str, Parameter], description: str) -> Json:
    return {
        "description": description,
        "type": "object",
        "properties": {name: build_parameter_schema(parameter) for name, parameter in parameters.items()},
        "required": [name for name, parameter in parameters.items() if parameter.is_required],
    }


def build_parameter_object(parameter: Parameter, location: str, *, is_required: bool) -> Json:
    return {
        "name": parameter.name,
        "in": location,
        "required": is_required,
        "schema": build_parameter_schema(parameter),
    }
