"""The plaintext of a grant: its refresh token, or its only access token if the third party issued no refresh token."""

import json

from hopseal_broker.rules.account_scopes import SHARED_TOKEN
from hopseal_broker.store.models import ConnectionGrant
from hopseal_broker.upstream.connection_client import Tokens


def has_shared_token(grant: ConnectionGrant) -> bool:
    return SHARED_TOKEN in (grant.wider_scope or "").split()


def encode_credential(tokens: Tokens, *, now: float) -> bytes:
    if tokens.refresh_token:
        return tokens.refresh_token.encode()
    expires_at = None if tokens.expires_in is None else int(now) + tokens.expires_in
    return json.dumps({"token": tokens.access_token, "expires_at": expires_at, "members": tokens.members}).encode()


def decode_shared_token(grant: ConnectionGrant, plaintext: bytes, *, now: float) -> Tokens | None:
    """Returns None if the access token has expired."""
    stored = json.loads(plaintext)
    expires_in = None if stored["expires_at"] is None else stored["expires_at"] - int(now)
    if expires_in is not None and expires_in <= 0:
        return None
    return Tokens(stored["token"], None, frozenset((grant.wider_scope or "").split()), expires_in, stored["members"])


def decode_revocable_token(grant: ConnectionGrant, plaintext: bytes) -> tuple[str, str]:
    """Returns the token and its RFC 7009 `token_type_hint`."""
    if has_shared_token(grant):
        return json.loads(plaintext)["token"], "access_token"
    return plaintext.decode(), "refresh_token"
