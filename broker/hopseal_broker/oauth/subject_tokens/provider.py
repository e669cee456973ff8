"""Starts a chain by exchanging a provider's ID token or JWT access token."""

from hopseal.http.responses import FetchError
from hopseal.wire import jose
from hopseal_broker.errors import InvalidRequest, TemporarilyUnavailable
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import issuance
from hopseal_broker.rules.authorization_details import read_budget
from hopseal_broker.store.oauth import chains
from hopseal_broker.upstream import OidcProvider


async def start_chain(request: AgentRequest, token: str) -> ResponseBody:
    """Raises InvalidToken for a token that cannot start a chain for this agent."""
    provider = _find_provider(request, token)
    audiences = request.broker.config.agents[request.agent_id].starts_from
    try:
        claims = await provider.verify(token, audience=audiences[provider.name], now=request.now)
    except FetchError as error:
        description = f"The keys of the provider {provider.name} could not be fetched: {error}."
        raise TemporarilyUnavailable(description) from None
    # An exchange must not remove the key binding that the provider applied.
    if "cnf" in claims and claims["cnf"] != {"jkt": request.thumbprint}:
        raise InvalidRequest("The subject_token is bound to another key than the DPoP proof's.")
    budget = read_budget(request.form)
    lease, hop = issuance.build_chain_start(request, provider.derive_principal(claims))
    earliest, latest = provider.get_issue_time_bounds(claims, now=request.now)
    await request.write(chains.start_from_provider, lease, hop, budget, issued_at=earliest, latest_issued_at=latest)
    return issuance.build_start_response(request, lease, hop, budget)


def _find_provider(request: AgentRequest, token: str) -> OidcProvider:
    issuer = jose.parse_unverified_claims(token).get("iss")
    for name in request.broker.config.agents[request.agent_id].starts_from:
        provider = request.broker.providers[name]
        if provider.is_issuer(issuer):
            return provider
    raise InvalidRequest(
        f"The subject_token is signed neither by the broker nor by a provider in "
        f"agents.{request.agent_id}.starts_from; its iss must be that provider's issuer exactly, "
        "including any trailing slash."
    )
