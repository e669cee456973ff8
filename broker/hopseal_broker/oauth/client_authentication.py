"""Client authentication with `private_key_jwt` (RFC 7523 §2.2 and §3)."""

from hopseal.http.responses import FetchError
from hopseal.wire import jose
from hopseal.wire.constants import JWT_ASSERTION
from hopseal.wire.jose import Claims, InvalidToken
from hopseal_broker.broker import Broker
from hopseal_broker.errors import InvalidClient, TemporarilyUnavailable, sanitize_for_message
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.parameters import DeclaredForm, Parameter, index_by_name
from hopseal_broker.store.oauth.tokens import SingleUseCredential

MAX_LIFETIME_SECONDS = 3600  # Bounds the replay cache, which stores each assertion until it expires.
_ASSERTION_TYPS = ("JWT", "jwt", "client-authentication+jwt")
_METHOD_ERROR = f"Authenticate with a client_assertion alone, and client_assertion_type={JWT_ASSERTION}."

PARAMETERS = index_by_name(
    Parameter(
        "client_assertion_type",
        "RFC 7523, section 2.2.",
        is_required=True,
        choices=(JWT_ASSERTION,),
        error_class=InvalidClient,
        error_description=_METHOD_ERROR,
    ),
    Parameter(
        "client_assertion",
        "Signed with the agent's registered key. Its iss and sub are the agent's ID, and its only aud is the issuer. "
        f"It has a jti, is single-use, and expires within {MAX_LIFETIME_SECONDS} s.",
        is_required=True,
        format="jwt",
        error_class=InvalidClient,
        error_description=_METHOD_ERROR,
    ),
    Parameter("client_id", "The assertion's iss.", format="agent_id"),
    Parameter(
        "client_secret",
        "Agents authenticate with keys.",
        is_forbidden=True,
        error_class=InvalidClient,
        error_description=_METHOD_ERROR,
    ),
)


async def authenticate_client(broker: Broker, form: Form, *, now: float) -> tuple[str, SingleUseCredential]:
    """Returns the agent's ID, and its assertion as a credential that the caller must consume."""
    form = DeclaredForm(form, PARAMETERS)
    form.validate_parameters("client_assertion_type", "client_secret")
    assertion = form["client_assertion"]
    try:
        agent_id = form.get("client_id") or jose.get_text_claim(jose.parse_unverified_claims(assertion), "iss")
        claims = await _verify_assertion(broker, agent_id, assertion)
        expires_at = _validate_claims(claims, agent_id=agent_id, issuer=broker.config.issuer, now=now)
        assertion_id = jose.get_text_claim(claims, "jti")
    except InvalidToken as error:
        raise InvalidClient(error.describe("client assertion")) from None
    replay_key = jose.compute_digest(f"assertion {agent_id} {assertion_id}")
    return agent_id, SingleUseCredential(replay_key, expires_at, InvalidClient, "client assertion")


async def _verify_assertion(broker: Broker, agent_id: str, assertion: str) -> Claims:
    if agent_id not in broker.config.agents:
        raise InvalidClient(
            f"No agent has the ID {sanitize_for_message(agent_id)}. Register it with `hopseal agent add`."
        )
    try:
        claims = await broker.agent_keys.verify(agent_id, assertion)
    except FetchError:
        # The error may describe the broker's network, so an unauthenticated client does not receive it.
        description = f"The broker cannot fetch agents.{agent_id}.jwks_uri. Its log has the cause."
        raise TemporarilyUnavailable(description) from None
    except InvalidToken as error:
        hint = f"sign it with a key registered for {agent_id} (HOPSEAL_KEY_FILE)"
        raise InvalidClient(f"The client assertion {error.problem}; {hint}.") from None
    if jose.parse_unverified_header(assertion).get("typ", "JWT") not in _ASSERTION_TYPS:
        raise InvalidClient("The client assertion has the typ of another kind of JWT.")
    return claims


def _validate_claims(claims: Claims, *, agent_id: str, issuer: str, now: float) -> int:
    """Returns the assertion's expiry."""
    if claims.get("iss") != agent_id or claims.get("sub") != agent_id:
        raise InvalidClient(f"The client assertion must have iss and sub {agent_id}.")
    # RFC 7523's revision allows only the issuer, since another server can advertise any endpoint URL as its own.
    if claims.get("aud") not in (issuer, [issuer]):
        raise InvalidClient(f"The client assertion must have the issuer, {issuer}, as its only aud.")
    expires_at = jose.require_current(claims, now=now)
    if expires_at > now + MAX_LIFETIME_SECONDS + jose.CLOCK_LEAD:
        raise InvalidClient(f"The client assertion must expire within {MAX_LIFETIME_SECONDS} s.")
    return expires_at
