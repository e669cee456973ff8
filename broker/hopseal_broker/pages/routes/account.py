"""The account page: a user's live chains, past approvals, passkeys, devices and connections."""

import time
from typing import Any

from fastapi import APIRouter, Response

from hopseal_broker.errors import PageError
from hopseal_broker.pages.context import CurrentSession, PageContext, PageContextDependency
from hopseal_broker.pages.routes import devices, first_passkey
from hopseal_broker.pages.routes.approvals import get_owned_approval
from hopseal_broker.rules.ids import is_id
from hopseal_broker.store.models import Chain, UserSession
from hopseal_broker.store.oauth import bulk_revocation, chains, revocations
from hopseal_broker.store.users import connection_grants, history, passkeys

router = APIRouter(prefix="/account")

PAGE_SIZE = 20
PREVIEW_SIZE = 5


@router.get("")
async def show_account(page_context: PageContextDependency, session: CurrentSession) -> Response:
    return page_context.render_page(
        "account",
        back="/account",
        **await _load_live_chains(page_context, session, before=None, page_size=PREVIEW_SIZE),
        **await _load_past_approvals(page_context, session, before=None, page_size=PREVIEW_SIZE),
        revoked_chain=await _find_revoked_chain(page_context, session),
        passkeys=await page_context.store.read(passkeys.list_passkeys, session.principal),
        max_passkeys=passkeys.MAX_PASSKEYS,
        session_passkey_id=session.passkey_id,
        grants=await page_context.store.read(connection_grants.list_grants, session.principal),
        devices=await devices.load_device_listing(page_context, session),
        offer=await first_passkey.get_enrolment_offer(page_context, session),
    )


@router.get("/jobs")
async def list_older_chains(page_context: PageContextDependency, session: CurrentSession) -> Response:
    before = page_context.request.query_params.get("before")
    values = await _load_live_chains(page_context, session, before=before, page_size=PAGE_SIZE)
    return page_context.render_page(
        "account_more", back="/account", title="Running jobs", list_template="chains.html", **values
    )


@router.get("/history")
async def list_older_approvals(page_context: PageContextDependency, session: CurrentSession) -> Response:
    before = page_context.request.query_params.get("before")
    values = await _load_past_approvals(page_context, session, before=before, page_size=PAGE_SIZE)
    return page_context.render_page(
        "account_more", back="/account", title="Past requests", list_template="history.html", **values
    )


@router.post("/jobs/{chain_id}/stop")
async def revoke_chain(page_context: PageContextDependency, session: CurrentSession, chain_id: str) -> Response:
    chain = await _get_owned_chain(page_context, session, chain_id)
    await page_context.store.write(bulk_revocation.revoke_chain, chain, by=session.principal, now=time.time())
    return page_context.redirect(f"/account?stopped={chain.id}")


async def _get_owned_chain(page_context: PageContext, session: UserSession, chain_id: str) -> Chain:
    """Raises the same 404 for another user's chain as for an unknown `chain_id`."""
    chain: Chain | None = await page_context.store.read(chains.get_chain, chain_id) if is_id(chain_id) else None
    if chain is None or chain.principal != session.principal:
        raise PageError("no_such_job", "You have no job at this address.", status=404)
    return chain


async def _find_revoked_chain(page_context: PageContext, session: UserSession) -> Chain | None:
    """Returns the chain that the untrusted `stopped` parameter names, if it is the user's and is revoked."""
    chain_id = page_context.request.query_params.get("stopped", "")
    if not is_id(chain_id) or not await page_context.store.read(revocations.find_revoked_ids, [chain_id]):
        return None
    chain: Chain | None = await page_context.store.read(chains.get_chain, chain_id)
    return chain if chain and chain.principal == session.principal else None


async def _load_live_chains(
    page_context: PageContext, session: UserSession, *, before: str | None, page_size: int
) -> dict[str, Any]:
    cursor = (await _get_owned_chain(page_context, session, before)).id if before else None
    summaries = await page_context.store.read(
        history.list_live_chains, session.principal, before=cursor, limit=page_size + 1, now=time.time()
    )
    return {"chain_summaries": summaries[:page_size], "has_more_chains": len(summaries) > page_size}


async def _load_past_approvals(
    page_context: PageContext, session: UserSession, *, before: str | None, page_size: int
) -> dict[str, Any]:
    cursor = await get_owned_approval(page_context, session, before) if before else None
    now = time.time()
    approvals = await page_context.store.read(
        history.list_past_approvals, session.principal, before=cursor, limit=page_size + 1, now=now
    )
    return {"past_approvals": approvals[:page_size], "has_more_approvals": len(approvals) > page_size, "now": now}
