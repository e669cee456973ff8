"""The authorization code grant with PKCE (RFC 6749 §4.1.3, RFC 7636): starts a chain with the user's consent."""

import hmac

from authlib.oauth2.rfc7636 import create_s256_code_challenge

from hopseal_broker.approvals import current_policy
from hopseal_broker.errors import InvalidGrant, InvalidScope, InvalidTarget
from hopseal_broker.oauth import parameters
from hopseal_broker.oauth.declarations import Grant
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import issuance
from hopseal_broker.oauth.tokens.id_token import sign_id_token
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.authorization_request import CODE_SECONDS, REDIRECT_URI
from hopseal_broker.rules.parameters import AUDIENCE, RESOURCE, Parameter, index_by_name
from hopseal_broker.store.oauth import authorization_codes

_VERIFIER_ERROR = "The code_verifier does not match the code_challenge."


async def handle_grant(request: AgentRequest) -> ResponseBody:
    config = request.broker.config
    form = request.form
    now = request.now
    code = await request.broker.store.read(authorization_codes.get_code, form["code"])
    if code is None or code.starter != request.agent_id:
        raise InvalidGrant("The code is unknown, has expired, or was issued to another agent.")
    if form["redirect_uri"] != code.redirect_uri:
        raise InvalidGrant("The redirect_uri is not the one in the authorization request.")
    code_challenge = create_s256_code_challenge(form["code_verifier"])
    if not hmac.compare_digest(code_challenge, code.code_challenge):
        raise InvalidGrant(_VERIFIER_ERROR)
    if code.thumbprint not in (None, request.thumbprint):  # RFC 9449 §10
        raise InvalidGrant("The DPoP proof's key does not match the dpop_jkt of the authorization request.")
    if code.chain_id is None and now >= code.expires_at:
        raise InvalidGrant("The code has expired. Send the user to the authorization endpoint again.")
    current_policy.check_path(config, code.principal, [code.starter], error_class=InvalidGrant)
    target = parameters.read_target(request)
    if target and code.target and target != code.target:
        raise InvalidTarget("The resource is not the one in the authorization request.")
    consented_scopes = frozenset(code.scope.split())
    lease, hop = downscoping.build_initial_tokens(
        config,
        starter=code.starter,
        principal=code.principal,
        target=target or code.target,
        scopes=consented_scopes,
        now=now,
    )
    is_first_use = await request.write(authorization_codes.consume_code, code, lease, hop, now=now)
    if not is_first_use:
        raise InvalidGrant("The code was used before, so the chain that it started has been ended.")
    response = issuance.build_start_response(request, lease, hop, code.parsed_budget)
    if code.wants_id_token:
        response["id_token"] = sign_id_token(request, code.principal, auth_time=code.signed_in_at, nonce=code.nonce)
    return response


GRANT = Grant(
    handle_grant,
    index_by_name(
        Parameter(
            "code", f"It expires after {CODE_SECONDS} s. Reusing it ends the chain that it started.", is_required=True
        ),
        REDIRECT_URI,
        Parameter(
            "code_verifier",
            "PKCE (RFC 7636, section 4.1).",
            is_required=True,
            pattern="[A-Za-z0-9._~-]{43,128}",
            error_class=InvalidGrant,
            error_description=_VERIFIER_ERROR,
        ),
        RESOURCE,
        AUDIENCE,
    ),
    description="Start a chain with the user's consent. Name the target here, unless the authorization request did.",
    errors=(InvalidGrant, InvalidScope),
)
