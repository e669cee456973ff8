"""Adds and removes passkeys. Each change requires a session and an assertion that is bound to that change."""

import hashlib
import json
import time
from functools import partial

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse
from webauthn.helpers import base64url_to_bytes

from hopseal.wire.jose import compute_digest
from hopseal_broker.pages.authentication import challenges, webauthn_ceremonies
from hopseal_broker.pages.context import CurrentSession, FormBody, PageContext, PageContextDependency
from hopseal_broker.store.models import Passkey, UserSession
from hopseal_broker.store.users import passkeys, users
from hopseal_broker.store.users.challenges import Challenge

router = APIRouter(prefix="/account/passkeys")


@router.post("/add/options")
async def create_addition_options(page_context: PageContextDependency, session: CurrentSession) -> Response:
    passkey_ids = await page_context.store.read(passkeys.check_passkey_addition, session.principal)
    user = await page_context.store.read(users.get_user, session.principal)
    build_options = partial(
        webauthn_ceremonies.build_creation_options, page_context.config, user, passkey_ids=passkey_ids
    )
    return challenges.issue_challenge(page_context, _build_addition_purpose(session), build_options)


@router.post("/add/confirmation")
async def create_confirmation_options(
    page_context: PageContextDependency, form: FormBody, session: CurrentSession
) -> Response:
    """Returns the options with which an existing passkey confirms the new one. Stores nothing."""
    passkey_ids = await page_context.store.read(passkeys.check_passkey_addition, session.principal)
    new_passkey, challenge = _verify_new_passkey(page_context, session, form["credential"])
    return JSONResponse(
        webauthn_ceremonies.build_request_options(
            page_context.config, _bind_challenge_to_passkey(new_passkey, challenge), passkey_ids
        )
    )


@router.post("/add")
async def add_passkey(page_context: PageContextDependency, form: FormBody, session: CurrentSession) -> Response:
    new_passkey, challenge = _verify_new_passkey(page_context, session, form["credential"])
    assertion = await webauthn_ceremonies.verify_assertion(
        page_context.broker,
        form["confirmation"],
        challenge=_bind_challenge_to_passkey(new_passkey, challenge),
        principal=session.principal,
    )
    await page_context.store.write(
        passkeys.add_confirmed_passkey, new_passkey, session, assertion, challenge, now=time.time()
    )
    return Response(status_code=204)


@router.post("/remove/options")
async def create_removal_options(
    page_context: PageContextDependency, form: FormBody, session: CurrentSession
) -> Response:
    passkey_id = form["passkey"]
    passkey_ids = await page_context.store.read(passkeys.check_passkey_removal, session.principal, passkey_id)
    build_options = partial(webauthn_ceremonies.build_request_options, page_context.config, passkey_ids=passkey_ids)
    return challenges.issue_challenge(page_context, _build_removal_purpose(session, passkey_id), build_options)


@router.post("/remove")
async def remove_passkey(page_context: PageContextDependency, form: FormBody, session: CurrentSession) -> Response:
    challenge = challenges.read_challenge(page_context, _build_removal_purpose(session, form["passkey"]))
    assertion = await webauthn_ceremonies.verify_assertion(
        page_context.broker,
        form["confirmation"],
        challenge=base64url_to_bytes(challenge.value),
        principal=session.principal,
    )
    await page_context.store.write(
        passkeys.remove_passkey, form["passkey"], session, assertion, challenge, now=time.time()
    )
    return Response(status_code=204)


def _build_addition_purpose(session: UserSession) -> str:
    return f"further passkey challenge {session.digest}"


def _build_removal_purpose(session: UserSession, passkey_id: str) -> str:
    return f"passkey removal challenge {session.digest} {compute_digest(passkey_id)}"


def _verify_new_passkey(page_context: PageContext, session: UserSession, credential: str) -> tuple[Passkey, Challenge]:
    challenge = challenges.read_challenge(page_context, _build_addition_purpose(session))
    expected = base64url_to_bytes(challenge.value)
    new_passkey = webauthn_ceremonies.verify_registration(
        page_context.config, credential, challenge=expected, principal=session.principal, now=time.time()
    )
    return new_passkey, challenge


def _bind_challenge_to_passkey(new_passkey: Passkey, challenge: Challenge) -> bytes:
    """Derives a challenge from the new key, so that its confirmation is invalid for any other key."""
    return hashlib.sha256(
        json.dumps(["add passkey", challenge.value, new_passkey.id, new_passkey.public_key]).encode()
    ).digest()
