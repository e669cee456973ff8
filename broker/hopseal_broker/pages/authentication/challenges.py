"""Random WebAuthn challenges for signing in and for managing passkeys."""

import secrets
import time
from collections.abc import Callable

from starlette.responses import JSONResponse, Response

from hopseal_broker.errors import PageError
from hopseal_broker.pages.authentication import cookies
from hopseal_broker.pages.authentication.encrypted_cookie import EncryptedCookie
from hopseal_broker.pages.authentication.webauthn_ceremonies import Options
from hopseal_broker.pages.context import PageContext
from hopseal_broker.store.users.challenges import Challenge

_CHALLENGE_COOKIE = EncryptedCookie(cookies.CHALLENGE, Challenge)


def issue_challenge(page_context: PageContext, purpose: str, build_options: Callable[[bytes], Options]) -> Response:
    """Returns the WebAuthn options for a new challenge, and stores the challenge in a cookie bound to `purpose`."""
    options = build_options(secrets.token_bytes(32))
    challenge = Challenge(options["challenge"], _CHALLENGE_COOKIE.compute_expiry())
    response = JSONResponse(options)
    _CHALLENGE_COOKIE.set(page_context, response, purpose, challenge)
    return response


def read_challenge(page_context: PageContext, purpose: str) -> Challenge:
    """Returns the browser's latest challenge. Raises PageError if it is missing, expired or for another `purpose`."""
    challenge = _CHALLENGE_COOKIE.read(page_context, purpose)
    if challenge is None:
        description = "This browser did not start that passkey prompt. Check that it accepts cookies, and try again."
        raise PageError("stale_challenge", description)
    if time.time() >= challenge.expires_at:
        raise PageError("stale_challenge", "The passkey prompt was open for too long. Try again.")
    return challenge
