"""Enrols a first passkey with an invite."""

import time
from functools import partial

from fastapi import APIRouter, Response
from webauthn.helpers import base64url_to_bytes

from hopseal.wire.jose import compute_digest
from hopseal_broker.pages.authentication import challenges, webauthn_ceremonies
from hopseal_broker.pages.context import FormBody, PageContextDependency
from hopseal_broker.store.users import enrolment, invites

router = APIRouter()


def _build_challenge_purpose(invite_secret: str) -> str:
    return f"enrolment challenge {compute_digest(invite_secret)}"


@router.get("/enrol")
async def show_enrolment_page(page_context: PageContextDependency) -> Response:
    return page_context.render_page("enrol")


@router.post("/enrol/options")
async def create_enrolment_options(page_context: PageContextDependency, form: FormBody) -> Response:
    """Does not consume the invite. The page also calls this on load, to show the invited user's name."""
    invite_secret = form.get("invite", "")
    user = await page_context.store.read(invites.get_invited_user, invite_secret, now=time.time())
    return challenges.issue_challenge(
        page_context,
        _build_challenge_purpose(invite_secret),
        partial(webauthn_ceremonies.build_creation_options, page_context.config, user),
    )


@router.post("/enrol")
async def enrol_with_invite(page_context: PageContextDependency, form: FormBody) -> Response:
    invite_secret = form["invite"]
    now = time.time()
    user = await page_context.store.read(invites.get_invited_user, invite_secret, now=now)
    challenge = challenges.read_challenge(page_context, _build_challenge_purpose(invite_secret))
    passkey = webauthn_ceremonies.verify_registration(
        page_context.config,
        form["credential"],
        challenge=base64url_to_bytes(challenge.value),
        principal=user.principal,
        now=now,
    )
    secret = await page_context.store.write(enrolment.enrol_with_invite, invite_secret, passkey, challenge, now=now)
    return await page_context.sessions.start_session(secret, Response(status_code=204))
