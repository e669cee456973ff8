"""The protocol's fixed identifiers."""

from typing import Final

JWT_ASSERTION: Final = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"  # RFC 7523 §2.2

TOKEN_EXCHANGE: Final = "urn:ietf:params:oauth:grant-type:token-exchange"  # RFC 8693 §2.1
CIBA: Final = "urn:openid:params:grant-type:ciba"  # CIBA Core §10.1

# RFC 8693 §3
ACCESS_TOKEN: Final = "urn:ietf:params:oauth:token-type:access_token"
REFRESH_TOKEN: Final = "urn:ietf:params:oauth:token-type:refresh_token"
ID_TOKEN: Final = "urn:ietf:params:oauth:token-type:id_token"
JWT_TOKEN: Final = "urn:ietf:params:oauth:token-type:jwt"

CONSENT_EXTENSION: Final = "urn:hopseal:a2a:consent:v1"
USER_CONSENT_REQUIRED: Final = "USER_CONSENT_REQUIRED"
AUTH_REQUIRED: Final = "AUTH_REQUIRED"

RECONNECT_TIMEOUT_SECONDS = 300  # How long a caller waits, by default, for a callee that resumes its tasks.
