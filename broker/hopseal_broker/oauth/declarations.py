"""What an endpoint or a grant declares. The pipeline enforces it, and the OpenAPI generator publishes it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from hopseal_broker.errors import (
    InvalidClient,
    InvalidDpopProof,
    InvalidRequest,
    InvalidTarget,
    OAuthError,
    SlowDown,
    TemporarilyUnavailable,
    UseDpopNonce,
)
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.parameters import Parameter

type Handler = Callable[[AgentRequest], Awaitable[ResponseBody]]
type ErrorClasses = tuple[type[OAuthError], ...]

# InvalidTarget is included because every form is rejected with it for a repeated resource or audience.
_PIPELINE_ERRORS = (InvalidRequest, InvalidTarget, InvalidClient, SlowDown, TemporarilyUnavailable)
_PROOF_ERRORS = (InvalidDpopProof, UseDpopNonce)

ERROR_MEMBERS = frozenset({"reason", "approval_state", "earlier_state", "earlier_details", "receipt"})
ERROR_REASONS = {
    "revoked": "the token or one of its ancestors was revoked, or the config no longer allows its path",
    "not_renewable": "the lease's chain has ended, or no approval below its source hop is open or closed recently",
    "request_key_reused": "the request_key was used with other details or along another path",
    "over_budget": "the payment exceeds the chain's remaining budget, or is in another currency",
    "too_many_pending": "the requesting agent has too many approvals pending in this chain",
    "too_many_asks": "this path has sent this user too many unapproved requests in the last hour",
}


@dataclass(frozen=True, slots=True)
class Grant:
    """A grant type of the token endpoint. `errors` omits those that every endpoint can raise."""

    handler: Handler
    parameters: Mapping[str, Parameter]
    accepts_authorization_details: bool = False
    _: KW_ONLY
    description: str
    errors: ErrorClasses = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class EndpointDeclaration:
    """An endpoint that accepts a form from an authenticated agent.

    Attributes:
        parameters: The parameters that `handler` may read.
        errors: The errors that `handler` can raise, beyond those of the pipeline.
        grants: For the token endpoint, each grant by its grant_type.
        proof: Whether a request carries a DPoP proof.
        allow_disabled_client: Whether `handler` can commit for an agent that the operator has disabled.
    """

    path: str
    handler: Handler
    summary: str
    description: str
    parameters: Mapping[str, Parameter]
    errors: ErrorClasses = ()
    grants: Mapping[str, Grant] = field(default_factory=dict)
    proof: Literal["required", "optional", "ignored"] = "ignored"
    success_status: int = 200
    supports_long_polling: bool = False
    allow_disabled_client: bool = False

    def list_errors(self) -> ErrorClasses:
        """Returns every error class that the endpoint can respond with, without duplicates."""
        error_classes: list[type[OAuthError]] = [*_PIPELINE_ERRORS, *self.errors]
        for grant in self.grants.values():
            error_classes.extend(grant.errors)
        if self.proof != "ignored":
            error_classes.extend(_PROOF_ERRORS)
        return tuple(dict.fromkeys(error_classes))

    def is_declared_error(self, error: OAuthError) -> bool:
        """Returns whether the class, status, members and reason of `error` are all declared."""
        if not isinstance(error, self.list_errors()) or not error.members.keys() <= ERROR_MEMBERS:
            return False
        if "reason" in error.members and error.members["reason"] not in ERROR_REASONS:
            return False
        # The pipeline sends invalid_request with 405 for a wrong method, and with 413 for an oversized body.
        return error.status == error.default_status or (
            isinstance(error, InvalidRequest) and error.status in (405, 413)
        )
