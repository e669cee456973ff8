"""The inbox: a user's pending approvals."""

import time
from functools import partial

from fastapi import APIRouter, Response

from hopseal.wire.jose import compute_digest
from hopseal_broker.pages import sse
from hopseal_broker.pages.context import CurrentSession, PageContext, PageContextDependency
from hopseal_broker.pages.routes import first_passkey
from hopseal_broker.rules.ids import is_id
from hopseal_broker.store.approvals import requests
from hopseal_broker.store.models import UserSession

router = APIRouter()

PAGE_SIZE = 50


@router.get("/")
async def redirect_to_inbox(page_context: PageContextDependency) -> Response:
    return page_context.redirect("/inbox")


@router.get("/inbox")
async def show_inbox(page_context: PageContextDependency, session: CurrentSession) -> Response:
    fragment = await _render_pending_approvals(page_context, session)
    offer = await first_passkey.get_enrolment_offer(page_context, session)
    return page_context.render_page("inbox", fragment=fragment, offer=offer, after=_read_page_cursor(page_context))


@router.get("/inbox/events")
async def stream_inbox_events(page_context: PageContextDependency) -> Response:
    return await sse.stream_fragments(page_context, partial(_render_pending_approvals, page_context))


def _read_page_cursor(page_context: PageContext) -> str:
    """Returns the ID of the previous page's last approval, or an empty string if `after` is not an ID."""
    after = page_context.request.query_params.get("after", "")
    return after if is_id(after) else ""


async def _render_pending_approvals(page_context: PageContext, session: UserSession) -> sse.Fragment:
    """Lists the oldest first, so that a new approval never moves a row that the user is about to tap."""
    after = _read_page_cursor(page_context)
    approvals, total_count = await page_context.store.read(
        requests.list_pending_approvals, session.principal, after=after, limit=PAGE_SIZE, now=time.time()
    )
    return sse.Fragment(
        version=compute_digest(" ".join([str(total_count), *(approval.id for approval in approvals)])),
        html=page_context.render(
            "inbox_list", approvals=approvals, remaining_count=total_count - len(approvals), after=after
        ),
        summary=f"{total_count or 'Nothing'} {'more ' if after else ''}waiting",
        expires_at=min((approval.expires_at for approval in approvals), default=None),
    )
