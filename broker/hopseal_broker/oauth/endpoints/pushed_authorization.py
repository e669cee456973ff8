"""Pushed authorization requests (RFC 9126), whose parameters the browser can neither read nor modify."""

from urllib.parse import urlencode

from hopseal_broker.errors import InvalidDpopProof
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules import authorization_request
from hopseal_broker.rules.parameters import Parameter, index_by_name
from hopseal_broker.store.oauth import pushed_requests


async def push_authorization_request(request: AgentRequest) -> ResponseBody:
    request.form.validate_parameters("request_uri")  # RFC 9126 §2.1
    parameters = {name: value for name, value in request.form.items() if not name.startswith("client_assertion")}
    parameters["client_id"] = request.agent_id
    if request.thumbprint:  # RFC 9449 §10.1
        parameters.setdefault("dpop_jkt", request.thumbprint)
        if parameters["dpop_jkt"] != request.thumbprint:
            raise InvalidDpopProof("dpop_jkt does not match the thumbprint of the DPoP proof's key.")
    authorization_request.parse_authorization_request(request.broker.config, parameters)
    request_uri = await request.write(pushed_requests.save_request, urlencode(parameters), now=request.now)
    return {"request_uri": request_uri, "expires_in": pushed_requests.LIFETIME_SECONDS}


ENDPOINT = EndpointDeclaration(
    path=paths.PUSHED_REQUEST,
    handler=push_authorization_request,
    summary="Push an authorization request",
    description="RFC 9126. A DPoP proof binds the code to its key, as dpop_jkt does.",
    parameters=index_by_name(
        *authorization_request.PARAMETERS.values(),
        Parameter("request_uri", "This endpoint issues it.", is_forbidden=True),
    ),
    errors=authorization_request.ERRORS,
    proof="optional",
    success_status=201,
)
