"""The broker's exceptions: one for the operator, and one for each OAuth error code."""

import re
from typing import ClassVar

# A URL's userinfo and query, and any string as long and opaque as a token, which a client may send in any parameter.
_POSSIBLE_SECRET = re.compile(r"(?<=//)[^/]*(?=@)|(?<=\?).+|[\w-]{43,}")


class OperatorError(Exception):
    """An error that the operator must correct. The command prints the message without a traceback."""


class OAuthError(Exception):
    """An error response (RFC 6749 §5.2). Each subclass's docstring is its description in the OpenAPI document.

    Args:
        description: Names the cause and the remediation. It must not contain a secret.
        status: Overrides the class's `default_status`.
        retry_after: Seconds for the Retry-After header of a 429 or 503 response.
        members: Further members of the response body.
    """

    code: str
    default_status: ClassVar[int] = 400

    def __init__(self, description: str, *, status: int | None = None, retry_after: int = 1, **members: str) -> None:
        super().__init__(description)
        self.description = description
        self.status = status or self.default_status
        self.retry_after = retry_after
        self.members = members

    def build_headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)} if self.status in (429, 503) else {}

    def build_body(self) -> dict[str, str]:
        # RFC 6749 §5.2 excludes these two characters from error_description.
        description = self.description.replace('"', "'").replace("\\", "/")
        return {"error": self.code, "error_description": description, **self.members}


class PageError(OAuthError):
    """An error that only a page returns. Its `code` is not part of the API for agents."""

    def __init__(self, code: str, description: str, *, status: int | None = None) -> None:
        super().__init__(description, status=status)
        self.code = code


class InvalidRequest(OAuthError):
    """A parameter is missing, repeated or invalid, or its token cannot be used."""

    code = "invalid_request"


class InvalidClient(OAuthError):
    """The client assertion is invalid or replayed, or the agent is unknown or disabled."""

    code = "invalid_client"
    default_status = 401


class InvalidDpopProof(OAuthError):
    """The DPoP proof is missing, invalid or replayed."""

    code = "invalid_dpop_proof"


class UseDpopNonce(OAuthError):
    """Send a new proof, with the nonce from the DPoP-Nonce header."""

    code = "use_dpop_nonce"


class InvalidGrant(OAuthError):
    """The code, lease or approval is unknown, used, expired, revoked or another agent's."""

    code = "invalid_grant"


class InvalidScope(OAuthError):
    """The scope exceeds that of the source token or the edge, or is insufficient for this request."""

    code = "invalid_scope"


class InvalidTarget(OAuthError):
    """The callee is missing, unknown, disabled, already in the path, or not on an edge."""

    code = "invalid_target"


class InvalidAuthorizationDetails(OAuthError):
    """The details are malformed, not accepted by this request, or not what was approved."""

    code = "invalid_authorization_details"


class InvalidBindingMessage(OAuthError):
    """The binding_message is too long, blank, or contains a control character."""

    code = "invalid_binding_message"


class InvalidRequestUri(OAuthError):
    """The request_uri is unknown, used, expired or another app's."""

    code = "invalid_request_uri"


class UnauthorizedClient(OAuthError):
    """The config does not allow this agent to make this request."""

    code = "unauthorized_client"


class UnsupportedGrantType(OAuthError):
    """The broker does not support this grant_type."""

    code = "unsupported_grant_type"


class UnsupportedResponseType(OAuthError):
    """response_type must be code."""

    code = "unsupported_response_type"


class RequestNotSupported(OAuthError):
    """The broker does not accept request objects."""

    code = "request_not_supported"


class ConsentRequired(OAuthError):
    """Every chain needs the user's consent, so prompt=none cannot be met."""

    code = "consent_required"


class ExpiredLoginHintToken(OAuthError):
    """The hop or lease has expired."""

    code = "expired_login_hint_token"


class UnknownUserId(OAuthError):
    """The chain's principal is an agent, so there is no user to approve."""

    code = "unknown_user_id"


class AuthorizationPending(OAuthError):
    """The user has not decided yet."""

    code = "authorization_pending"


class AccessDenied(OAuthError):
    """The user denied the request, now or earlier in this chain."""

    code = "access_denied"


class SlowDown(OAuthError):
    """Too many requests, or, with a reason, too many approval requests to this user."""

    code = "slow_down"
    default_status = 429


class ExpiredToken(OAuthError):
    """The approval has expired."""

    code = "expired_token"


class AlreadyRedeemed(OAuthError):
    """The approval was redeemed under another idempotency_key. Do not act on it again."""

    code = "already_redeemed"
    default_status = 409


class TemporarilyUnavailable(OAuthError):
    """The database, or a key set that the broker must fetch, is unavailable."""

    code = "temporarily_unavailable"
    default_status = 503


class ServerError(OAuthError):
    """An unexpected exception occurred in the broker."""

    code = "server_error"
    default_status = 500


def sanitize_for_message(text: str) -> str:
    """Returns untrusted `text` quoted, truncated, escaped and without possible secrets, for a description or a log."""
    text = _POSSIBLE_SECRET.sub("...", text[:2048])
    return ascii(text if len(text) <= 80 else f"{text[:77]}...")
