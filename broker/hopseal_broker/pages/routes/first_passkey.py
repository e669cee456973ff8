"""Enrols a first passkey after a recent sign-in at a provider."""

import time
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, Response
from webauthn.helpers import base64url_to_bytes

from hopseal_broker.pages.authentication import challenges, webauthn_ceremonies
from hopseal_broker.pages.context import CurrentSession, FormBody, PageContext, PageContextDependency
from hopseal_broker.store.models import UserSession
from hopseal_broker.store.users import enrolment
from hopseal_broker.store.users.enrolment import EnrolmentEligibility
from hopseal_broker.upstream.oidc_client import OidcClient

router = APIRouter(prefix="/first-passkey")


@dataclass(frozen=True, slots=True)
class EnrolmentOffer:
    """The data of first_passkey.html, which pages embed for a user who has no passkey."""

    eligibility: EnrolmentEligibility
    client: OidcClient | None  # None if the user's provider is no longer configured.


async def get_enrolment_offer(page_context: PageContext, session: UserSession) -> EnrolmentOffer | None:
    eligibility = await page_context.store.read(enrolment.get_enrolment_eligibility, session, now=time.time())
    if eligibility == EnrolmentEligibility.HAS_PASSKEY:
        return None
    return EnrolmentOffer(eligibility, page_context.oidc_clients.get(session.principal.partition("|")[0]))


def _build_challenge_purpose(session: UserSession) -> str:
    return f"first passkey challenge {session.digest}"


@router.post("/options")
async def create_options(page_context: PageContextDependency, session: CurrentSession) -> Response:
    user = await page_context.store.read(enrolment.require_enrolment_eligibility, session, now=time.time())
    return challenges.issue_challenge(
        page_context,
        _build_challenge_purpose(session),
        partial(webauthn_ceremonies.build_creation_options, page_context.config, user),
    )


@router.post("")
async def enrol_with_session(page_context: PageContextDependency, form: FormBody, session: CurrentSession) -> Response:
    now = time.time()
    challenge = challenges.read_challenge(page_context, _build_challenge_purpose(session))
    passkey = webauthn_ceremonies.verify_registration(
        page_context.config,
        form["credential"],
        challenge=base64url_to_bytes(challenge.value),
        principal=session.principal,
        now=now,
    )
    secret = await page_context.store.write(enrolment.enrol_with_session, session, passkey, challenge, now=now)
    return await page_context.sessions.start_session(secret, Response(status_code=204))
