"""The revocation endpoint (RFC 7009), for any token or `auth_req_id` that was issued to the caller."""

from hopseal.wire.jose import InvalidToken
from hopseal_broker.errors import UnauthorizedClient
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import issued_tokens
from hopseal_broker.rules.parameters import Parameter, index_by_name


async def revoke_token(request: AgentRequest) -> ResponseBody:
    try:
        issued_token = await issued_tokens.resolve_token(request, request.form["token"])
    except InvalidToken:
        return {}  # RFC 7009 §2.2: an invalid token is not an error.
    await request.write(issued_token.revoke, now=request.now)
    return {}


ENDPOINT = EndpointDeclaration(
    path=paths.REVOCATION,
    handler=revoke_token,
    summary="Revoke a token and its descendants",
    description=(
        "RFC 7009. Revoking the originating client's lease ends the chain. Revoking an auth_req_id or an approval "
        "token cancels its approval. An unknown token also results in 200, and token_type_hint is ignored."
    ),
    parameters=index_by_name(
        Parameter("token", "A token or auth_req_id issued to the caller, even if expired.", is_required=True)
    ),
    errors=(UnauthorizedClient,),
)
