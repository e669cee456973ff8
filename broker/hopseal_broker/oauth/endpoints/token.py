"""The token endpoint (RFC 6749 §3.2), which dispatches on grant_type."""

from dataclasses import replace

from hopseal_broker.errors import InvalidAuthorizationDetails, UnsupportedGrantType
from hopseal_broker.oauth import parameters, paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.grants import GRANTS
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.parameters import DeclaredForm, Parameter, index_by_name


async def handle_token_request(request: AgentRequest) -> ResponseBody:
    grant = GRANTS.get(request.form["grant_type"])
    if grant is None:
        raise UnsupportedGrantType(f"The grant_type must be one of: {', '.join(GRANTS)}.")
    if "authorization_details" in request.form and not grant.accepts_authorization_details:
        raise parameters.build_misplaced_details_error()
    grant_form = DeclaredForm(request.form, grant.parameters)
    return await grant.handler(replace(request, form=grant_form))


ENDPOINT = EndpointDeclaration(
    path=paths.TOKEN,
    handler=handle_token_request,
    summary="Get a hop, a lease or an approval token",
    description="The other parameters depend on grant_type.",
    parameters=index_by_name(
        Parameter("grant_type", "Selects the grant.", is_required=True),
        Parameter("authorization_details", "Request an approval at the backchannel endpoint.", is_forbidden=True),
    ),
    errors=(UnsupportedGrantType, InvalidAuthorizationDetails),
    grants=GRANTS,
    proof="required",
    supports_long_polling=True,
)
