"""The registry of the token endpoint's grants, by grant_type."""

from hopseal.wire import constants
from hopseal_broker.errors import AccessDenied, AuthorizationPending, ExpiredToken, InvalidGrant
from hopseal_broker.oauth.declarations import Grant
from hopseal_broker.oauth.grants import authorization_code, ciba, client_credentials, refresh_token, token_exchange
from hopseal_broker.rules.parameters import Parameter, index_by_name

_CIBA_GRANT = Grant(
    ciba.handle_grant,
    index_by_name(Parameter("auth_req_id", "From the backchannel endpoint.", is_required=True)),
    description="Poll for an approval and get its token. Only this grant supports the Prefer header.",
    errors=(InvalidGrant, AuthorizationPending, AccessDenied, ExpiredToken),
)

GRANTS = {
    "authorization_code": authorization_code.GRANT,
    "client_credentials": client_credentials.GRANT,
    "refresh_token": refresh_token.GRANT,
    constants.TOKEN_EXCHANGE: token_exchange.GRANT,
    constants.CIBA: _CIBA_GRANT,
}
