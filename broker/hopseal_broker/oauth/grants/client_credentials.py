"""The client credentials grant (RFC 6749 §4.4): starts a chain whose principal is the agent itself."""

from hopseal_broker.errors import InvalidAuthorizationDetails, InvalidScope, UnauthorizedClient
from hopseal_broker.oauth import parameters
from hopseal_broker.oauth.declarations import Grant
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import issuance
from hopseal_broker.rules import principals
from hopseal_broker.rules.authorization_details import read_budget
from hopseal_broker.rules.parameters import AUDIENCE, BUDGET, RESOURCE, index_by_name
from hopseal_broker.store.oauth import chains


async def handle_grant(request: AgentRequest) -> ResponseBody:
    client_id = request.agent_id
    if not request.broker.config.agents[client_id].acts_alone:
        raise UnauthorizedClient(f"{client_id} may act only for a user. See agents.{client_id}.acts_alone.")
    budget = read_budget(request.form)
    lease, hop = issuance.build_chain_start(request, principals.build_agent_principal(client_id))
    await request.write(chains.start_chain, lease, hop, budget)
    return issuance.build_start_response(request, lease, hop, budget)


GRANT = Grant(
    handle_grant,
    index_by_name(RESOURCE, AUDIENCE, parameters.SCOPE, BUDGET),
    accepts_authorization_details=True,
    description="Start a chain for the agent itself, if it has acts_alone.",
    errors=(UnauthorizedClient, InvalidScope, InvalidAuthorizationDetails),
)
