"""Declares and reads the request parameters that several grants share."""

from hopseal_broker.errors import InvalidAuthorizationDetails, InvalidScope, OAuthError
from hopseal_broker.oauth.request import AgentRequest
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.parameters import Parameter

SCOPE = Parameter("scope", "Space-separated scopes. The default is every scope that the source and the edge share.")


def read_target(request: AgentRequest) -> str | None:
    return request.broker.config.resolve_target(
        resource=request.form.get("resource"), audience=request.form.get("audience")
    )


def read_requested_scopes(request: AgentRequest) -> downscoping.Scopes | None:
    scopes = downscoping.parse_requested_scopes(request.form.get("scope"))
    if scopes is None and "scope" in request.form:
        raise InvalidScope("The scope names none that a hop can carry. Omit it to get every allowed scope.")
    return scopes


def build_misplaced_details_error() -> OAuthError:
    return InvalidAuthorizationDetails(
        "authorization_details is not accepted here. Set a budget when the chain is requested, "
        "and request an approval at the backchannel endpoint."
    )
