"""Example values. The JWT is well-formed and has no claims."""

import json

from hopseal_broker.config import Config
from hopseal_broker.rules.parameters import Parameter
from openapi.generator.schema_builders import Json

CONFIG = Config.model_validate(
    {"issuer": "https://broker.example.com", "scopes": {"payments:charge": "Ask you to approve payments"}}
)
(SCOPE,) = CONFIG.scopes
JWT = "eyJhbGciOiJFUzI1NiJ9.e30.c2lnbmF0dXJl"
RANDOM = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM"
ID = "01a2dca2c0009f3b6c1d4e5f60718293"
CALLEE = "https://pay.example.com"
PAYMENT = {
    "type": "payment",
    "amount": "412.50",
    "currency": "EUR",
    "payee": {"id": "PT50000201231234567890154", "name": "Hotel Lisboa"},
}
ERROR_MEMBERS = {"already_redeemed": {"receipt": JWT}, "authorization_pending": {"approval_state": "pending"}}

_EXAMPLES_BY_FORMAT = {
    "jwt": JWT,
    "details": json.dumps([PAYMENT]),
    "budget": json.dumps([{"type": "budget", "amount": "500.00", "currency": "EUR"}]),
}
_EXAMPLES_BY_NAME = {
    **dict.fromkeys(("code", "code_challenge", "code_verifier", "auth_req_id", "idempotency_key", "token"), RANDOM),
    "Prefer": "wait=25",
    "redirect_uri": "https://app.example.com/callback",
    "resource": CALLEE,
    "scope": SCOPE,
    "state": "af0ifjsldkj",
}


def list_parameter_examples(parameter: Parameter) -> list[str]:
    if parameter.is_required and parameter.choices:
        return [parameter.choices[0]]
    example = _EXAMPLES_BY_FORMAT.get(parameter.format) or _EXAMPLES_BY_NAME.get(parameter.name)
    return [example] if example else []


def build_form_example(form: Json) -> Json:
    return {name: schema["examples"][0] for name, schema in form["properties"].items() if "examples" in schema}
