"""Passkey sign-in, and sign-out. The handler of `SessionRequired` renders the sign-in page."""

import time
from functools import partial

from fastapi import APIRouter, Response
from webauthn.helpers import base64url_to_bytes

from hopseal_broker.pages.authentication import challenges, webauthn_ceremonies
from hopseal_broker.pages.context import FormBody, PageContextDependency
from hopseal_broker.pages.return_urls import sanitize_return_path
from hopseal_broker.store.users import authentication

router = APIRouter()

_CHALLENGE_PURPOSE = "sign-in challenge"


@router.post("/sign-in/options")
async def create_sign_in_options(page_context: PageContextDependency) -> Response:
    return challenges.issue_challenge(
        page_context, _CHALLENGE_PURPOSE, partial(webauthn_ceremonies.build_request_options, page_context.config)
    )


@router.post("/sign-in")
async def sign_in(page_context: PageContextDependency, form: FormBody) -> Response:
    challenge = challenges.read_challenge(page_context, _CHALLENGE_PURPOSE)
    assertion = await webauthn_ceremonies.verify_assertion(
        page_context.broker, form["credential"], challenge=base64url_to_bytes(challenge.value), principal=None
    )
    secret = await page_context.store.write(authentication.sign_in_with_passkey, assertion, challenge, now=time.time())
    return await page_context.sessions.start_session(secret, Response(status_code=204))


@router.post("/sign-out")
async def sign_out(page_context: PageContextDependency, form: FormBody) -> Response:
    return_path = sanitize_return_path(form.get("back", ""))
    return await page_context.sessions.end_session(page_context.redirect(return_path))
