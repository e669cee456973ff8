"""An app's request to start a chain with the user's consent."""

from dataclasses import replace

import pytest

from hopseal.wire.authorization_details import Budget
from hopseal_broker.rules.authorization_request import AuthorizationRequest, parse_authorization_request
from tests.broker.rules.support import CALLBACK, POLICY, expect_oauth_error

CODE_CHALLENGE = "Az09_-".ljust(43, "x")
REQUIRED_PARAMETERS = {
    "client_id": "app",
    "redirect_uri": CALLBACK,
    "response_type": "code",
    "code_challenge": CODE_CHALLENGE,
    "code_challenge_method": "S256",
}


def parse_request(**changes):
    return parse_authorization_request(
        POLICY, {name: value for name, value in (REQUIRED_PARAMETERS | changes).items() if value is not None}
    )


def test_a_minimal_request_gets_the_clients_maximum_scopes_and_defaults():
    assert parse_request() == AuthorizationRequest(
        starter="app",
        redirect_uri=CALLBACK,
        state=None,
        code_challenge=CODE_CHALLENGE,
        target=None,
        scopes={"book", "pay", "mail"},
        budget=None,
        wants_id_token=False,
        nonce=None,
        thumbprint=None,
    )


@pytest.mark.parametrize(
    ("parameters", "expected_fields"),
    [
        ({"state": "s" * 2048, "nonce": "n" * 2048}, {"state": "s" * 2048, "nonce": "n" * 2048}),
        ({"dpop_jkt": "k" * 43}, {"thumbprint": "k" * 43}),
        ({"scope": "openid pay"}, {"scopes": {"pay"}, "wants_id_token": True}),
        ({"resource": "https://travel.example"}, {"target": "travel"}),
        ({"audience": "clock"}, {"target": "clock"}),
        ({"response_mode": "query", "prompt": "login nonesuch"}, {}),
        (
            {"authorization_details": '[{"type": "budget", "amount": "5", "currency": "EUR"}]'},
            {"budget": Budget("5", "EUR")},
        ),
    ],
)
def test_each_optional_parameter_sets_only_its_own_field(parameters, expected_fields):
    assert parse_request(**parameters) == replace(parse_request(), **expected_fields)


@pytest.mark.parametrize(
    ("invalid_parameters", "code", "reason"),
    [
        ({"client_id": None}, "invalid_request", "client_id"),
        ({"client_id": "unknown"}, "invalid_request", "client_id"),
        ({"client_id": "travel"}, "invalid_request", "redirect_uri"),
        ({"redirect_uri": None}, "invalid_request", "redirect_uri"),
        ({"redirect_uri": f"{CALLBACK}/"}, "invalid_request", "redirect_uri"),
        ({"request": "a.b.c"}, "request_not_supported", "request object"),
        ({"response_type": None}, "unsupported_response_type", "response_type"),
        ({"response_type": "code token"}, "unsupported_response_type", "response_type"),
        ({"response_mode": "fragment"}, "invalid_request", "response_mode"),
        ({"code_challenge_method": None}, "invalid_request", "PKCE"),
        ({"code_challenge_method": "plain"}, "invalid_request", "PKCE"),
        ({"code_challenge": None}, "invalid_request", "PKCE"),
        ({"code_challenge": "x" * 42}, "invalid_request", "PKCE"),
        ({"code_challenge": "x" * 44}, "invalid_request", "PKCE"),
        ({"code_challenge": "x" * 42 + "+"}, "invalid_request", "PKCE"),
        ({"dpop_jkt": "x" * 44}, "invalid_request", "dpop_jkt"),
        ({"state": "s" * 2049}, "invalid_request", "state"),
        ({"state": "two\nlines"}, "invalid_request", "state"),
        ({"nonce": "n" * 2049}, "invalid_request", "nonce"),
        ({"prompt": "login none"}, "consent_required", "prompt=none"),
        ({"scope": "admin"}, "invalid_scope", "'admin'"),
        ({"audience": "payments"}, "invalid_target", "may not call"),
        ({"audience": "travel", "scope": "mail"}, "invalid_scope", "none of"),
    ],
)
def test_a_request_with_one_invalid_parameter_is_rejected(invalid_parameters, code, reason):
    with expect_oauth_error(code, reason):
        parse_request(**invalid_parameters)
