"""The refresh token grant (RFC 6749 §6): issues a hop from a lease. The lease does not rotate."""

from hopseal.wire.jose import InvalidToken
from hopseal_broker.approvals import current_policy
from hopseal_broker.errors import InvalidGrant, InvalidScope
from hopseal_broker.oauth import parameters
from hopseal_broker.oauth.declarations import Grant
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.subject_tokens import local
from hopseal_broker.oauth.tokens import issuance
from hopseal_broker.rules.parameters import AUDIENCE, RESOURCE, Parameter, index_by_name


async def handle_grant(request: AgentRequest) -> ResponseBody:
    try:
        lease = local.read_source(request, request.form["refresh_token"], "lease", error_class=InvalidGrant)
    except InvalidToken as error:
        raise InvalidGrant(error.describe("refresh_token")) from None
    await current_policy.check_chain_grant(request.broker, lease, lease.path, error_class=InvalidGrant)
    return await issuance.issue_hop(request, lease)


GRANT = Grant(
    handle_grant,
    index_by_name(
        Parameter("refresh_token", "The caller's own lease.", is_required=True, format="jwt"),
        RESOURCE,
        AUDIENCE,
        parameters.SCOPE,
    ),
    description="Get a hop from a lease. The lease does not rotate.",
    errors=(InvalidGrant, InvalidScope),
)
