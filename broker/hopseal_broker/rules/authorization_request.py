"""Validates an app's request to start a chain with the user's consent (RFC 6749 §4.1.1)."""

from collections.abc import Mapping
from dataclasses import dataclass

from hopseal.wire.authorization_details import Budget
from hopseal_broker.errors import (
    AccessDenied,
    ConsentRequired,
    InvalidAuthorizationDetails,
    InvalidRequest,
    InvalidRequestUri,
    InvalidScope,
    InvalidTarget,
    RequestNotSupported,
    TemporarilyUnavailable,
    UnsupportedResponseType,
    sanitize_for_message,
)
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.authorization_details import read_budget
from hopseal_broker.rules.parameters import AUDIENCE, BUDGET, RESOURCE, DeclaredForm, Parameter, index_by_name
from hopseal_broker.rules.policy import Policy

CODE_SECONDS = 60

SHA256_PATTERN = "[A-Za-z0-9_-]{43}"
_PKCE_ERROR = "PKCE is required: send a code_challenge and code_challenge_method=S256."

REDIRECT_URI = Parameter(
    "redirect_uri", "One of the app's redirect_uris, matched exactly.", is_required=True, format="url"
)
PARAMETERS = index_by_name(
    Parameter(
        "response_type",
        "Only the authorization code flow is supported.",
        is_required=True,
        choices=("code",),
        error_class=UnsupportedResponseType,
        error_description="response_type must be code.",
    ),
    REDIRECT_URI,
    Parameter(
        "code_challenge", "PKCE (RFC 7636).", is_required=True, pattern=SHA256_PATTERN, error_description=_PKCE_ERROR
    ),
    Parameter(
        "code_challenge_method", "PKCE (RFC 7636).", is_required=True, choices=("S256",), error_description=_PKCE_ERROR
    ),
    RESOURCE,
    AUDIENCE,
    Parameter("scope", "The chain's scopes, by default all on the app's edges. openid adds an ID token."),
    Parameter("state", "Printable text that the redirect returns.", format="printable", max_length=2048),
    Parameter("nonce", "Printable text that the ID token returns.", format="printable", max_length=2048),
    Parameter(
        "dpop_jkt",
        "Binds the code to the DPoP key with this thumbprint (RFC 9449).",
        pattern=SHA256_PATTERN,
        error_description="dpop_jkt must be a SHA-256 JWK thumbprint.",
    ),
    Parameter("response_mode", "The response is always in the query.", choices=("query",)),
    Parameter("prompt", "none results in consent_required. Other values are ignored."),
    Parameter(
        "request",
        "Request objects are not supported.",
        is_forbidden=True,
        error_class=RequestNotSupported,
        error_description="Send the parameters themselves, not a request object.",
    ),
    BUDGET,
)
ERRORS = (
    InvalidRequest,
    InvalidScope,
    InvalidTarget,
    InvalidAuthorizationDetails,
    UnsupportedResponseType,
    RequestNotSupported,
    ConsentRequired,
)

# The authorization endpoint also accepts a reference to a pushed request, and has two ways to report an error.
QUERY_PARAMETERS = index_by_name(
    Parameter("client_id", "The app's agent ID.", is_required=True, format="agent_id"),
    Parameter("request_uri", "From the pushed request endpoint. The pushed parameters replace the others."),
    *PARAMETERS.values(),
)
PAGE_ERRORS = (InvalidRequest, InvalidTarget, InvalidRequestUri, TemporarilyUnavailable)
REDIRECTED_ERRORS = (*ERRORS, AccessDenied)


@dataclass(frozen=True, slots=True)
class AuthorizationRequest:
    starter: str
    redirect_uri: str
    state: str | None
    code_challenge: str
    target: str | None  # None if the client will name it at the token endpoint.
    scopes: frozenset[str]
    budget: Budget | None
    wants_id_token: bool
    nonce: str | None
    thumbprint: str | None


def validate_redirect_uri(policy: Policy, parameters: Mapping[str, str]) -> str:
    """Returns the redirect_uri if it is registered for the client_id.

    RFC 6749 §4.1.2.1: an error from this function is shown to the user. Later errors are sent to the returned URI.
    """
    client_id = parameters.get("client_id", "")
    redirect_uri = parameters.get("redirect_uri", "")
    if client_id not in policy.agents:
        raise InvalidRequest(f"No agent has the client_id {sanitize_for_message(client_id)}.")
    if redirect_uri not in policy.agents[client_id].redirect_uris:
        raise InvalidRequest(f"The redirect_uri is not in agents.{client_id}.redirect_uris.")
    return redirect_uri


def parse_authorization_request(policy: Policy, parameters: Mapping[str, str]) -> AuthorizationRequest:
    redirect_uri = validate_redirect_uri(policy, parameters)
    client_id = parameters["client_id"]
    form = DeclaredForm(parameters, PARAMETERS)
    form.validate_parameters(
        "request",
        "response_type",
        "response_mode",
        "code_challenge_method",
        "code_challenge",
        "dpop_jkt",
        "state",
        "nonce",
    )
    if "none" in form.get("prompt", "").split():
        raise ConsentRequired("Every chain needs the user's consent, so prompt=none cannot be met.")
    requested_scopes = downscoping.parse_requested_scopes(form.get("scope"))
    scopes = downscoping.compute_chain_scopes(policy, client_id, requested_scopes)
    target = policy.resolve_target(resource=form.get("resource"), audience=form.get("audience"))
    if target is not None:
        edge_scopes = downscoping.get_edge_scopes(policy, client_id, target)
        if edge_scopes and edge_scopes.isdisjoint(scopes):
            raise InvalidScope(f"The edge agents.{client_id}.may_call.{target} carries none of the requested scopes.")
    return AuthorizationRequest(
        starter=client_id,
        redirect_uri=redirect_uri,
        state=form.get("state"),
        code_challenge=form["code_challenge"],
        target=target,
        scopes=scopes,
        budget=read_budget(form),
        wants_id_token=downscoping.is_id_token_requested(form.get("scope")),
        nonce=form.get("nonce"),
        thumbprint=form.get("dpop_jkt"),
    )
