"""The token exchange grant (RFC 8693): issues a hop or a lease, renews a lease, or starts a chain."""

from hopseal.wire import constants
from hopseal.wire.jose import InvalidToken
from hopseal_broker.approvals import current_policy
from hopseal_broker.errors import InvalidAuthorizationDetails, InvalidGrant, InvalidRequest, InvalidScope, InvalidTarget
from hopseal_broker.oauth import parameters
from hopseal_broker.oauth.declarations import Grant
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.subject_tokens import local, provider
from hopseal_broker.oauth.tokens import chain_tokens, issuance
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.parameters import AUDIENCE, BUDGET, RESOURCE, Parameter, index_by_name
from hopseal_broker.store.oauth import leases, tokens


async def handle_grant(request: AgentRequest) -> ResponseBody:
    form = request.form
    subject_token = form["subject_token"]
    subject_type = form["subject_token_type"]
    form.validate_parameters("actor_token", "actor_token_type")
    requested_type = form.get("requested_token_type", constants.ACCESS_TOKEN)
    is_lease_requested = requested_type == constants.REFRESH_TOKEN
    try:
        if subject_type == constants.REFRESH_TOKEN:
            if not is_lease_requested:
                raise InvalidRequest(
                    "This subject_token_type renews a lease, so requested_token_type must be the same. "
                    "To get a hop, send grant_type=refresh_token."
                )
            response = await _renew_lease(request, subject_token)
        elif request.broker.keys.has_key_for_token(subject_token):
            response = await _exchange_hop(request, subject_token, subject_type, is_lease_requested=is_lease_requested)
        elif is_lease_requested:
            raise InvalidRequest("The subject_token is not a hop, and only a hop can be exchanged for a lease.")
        else:
            response = await provider.start_chain(request, subject_token)
    except InvalidToken as error:
        raise InvalidRequest(error.describe("subject_token")) from None  # RFC 8693 §2.2.2
    response["issued_token_type"] = requested_type
    return response


async def _exchange_hop(
    request: AgentRequest, subject_token: str, subject_type: str, *, is_lease_requested: bool
) -> ResponseBody:
    if "authorization_details" in request.form:
        raise parameters.build_misplaced_details_error()
    if subject_type != constants.ACCESS_TOKEN:
        raise InvalidRequest(f"The subject_token is the broker's own, so its type must be {constants.ACCESS_TOKEN}.")
    source = local.read_source(request, subject_token, "hop")
    await current_policy.check_chain_grant(request.broker, source, source.path, error_class=InvalidRequest)
    if is_lease_requested:
        return await _issue_lease(request, source)
    return await issuance.issue_hop(request, source)


async def _issue_lease(request: AgentRequest, source: downscoping.Token) -> ResponseBody:
    _require_no_target(request)
    ancestry = await request.broker.store.read(tokens.require_live, source)
    scopes = parameters.read_requested_scopes(request)
    lease = downscoping.build_lease(source, scopes=scopes, horizon=ancestry.horizon, now=request.now)
    await request.record_token(lease, source=source)
    return _build_lease_response(request, lease)


async def _renew_lease(request: AgentRequest, subject_token: str) -> ResponseBody:
    if "authorization_details" in request.form:
        raise parameters.build_misplaced_details_error()
    _require_no_target(request)
    # An outage or a suspended host can outlast a lease, so renewal depends on the approval below it and not on `exp`.
    lease = local.read_source(request, subject_token, "lease", allow_expired=True)
    await current_policy.check_chain_grant(request.broker, lease, lease.path, error_class=InvalidRequest)
    downscoping.require_unchanged_scopes(lease, parameters.read_requested_scopes(request))
    renewed_lease = await request.write(leases.renew_lease, lease, now=request.now)
    return _build_lease_response(request, renewed_lease)


def _require_no_target(request: AgentRequest) -> None:
    if "resource" in request.form or "audience" in request.form:
        raise InvalidTarget("A lease has no target. Send resource or audience when you use the lease.")


def _build_lease_response(request: AgentRequest, lease: downscoping.Token) -> ResponseBody:
    return {
        "access_token": chain_tokens.sign_lease(request, lease),
        "token_type": "N_A",
        "expires_in": lease.expires_at - lease.issued_at,
        "scope": " ".join(sorted(lease.scopes)),
    }


GRANT = Grant(
    handle_grant,
    index_by_name(
        Parameter(
            "subject_token",
            "A hop addressed to the caller, its own lease, or a provider's ID token or JWT access token.",
            is_required=True,
            format="jwt",
        ),
        Parameter(
            "subject_token_type",
            "A hop is an access token, and a lease is a refresh token.",
            is_required=True,
            choices=(constants.ACCESS_TOKEN, constants.ID_TOKEN, constants.JWT_TOKEN, constants.REFRESH_TOKEN),
        ),
        Parameter(
            "requested_token_type",
            "A refresh token is a lease, which takes no target. A renewal must request one.",
            choices=(constants.ACCESS_TOKEN, constants.REFRESH_TOKEN),
        ),
        RESOURCE,
        AUDIENCE,
        parameters.SCOPE,
        BUDGET,
        Parameter("actor_token", "The authenticated agent is the actor.", is_forbidden=True),
        Parameter("actor_token_type", "The authenticated agent is the actor.", is_forbidden=True),
    ),
    accepts_authorization_details=True,
    description=(
        "Exchange an inbound hop for the next hop or a lease, renew a lease, or start a chain from a provider's token "
        "(RFC 8693). A lease, even if expired, can be renewed while an approval below its source hop is open, and "
        "until an hour after that approval's decision, redemption or expiry. It keeps its jti."
    ),
    errors=(InvalidGrant, InvalidScope, InvalidAuthorizationDetails),
)
