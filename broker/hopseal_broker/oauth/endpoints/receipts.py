"""The receipts endpoint: the broker's record of what was redeemed below a token, or by the client itself."""

from sqlalchemy import Connection

from hopseal.wire import jose
from hopseal.wire.jose import InvalidToken, UnknownKey
from hopseal_broker.errors import InvalidGrant, InvalidRequest, UnauthorizedClient
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.tokens import issued_tokens
from hopseal_broker.oauth.tokens.issued_tokens import IssuedToken
from hopseal_broker.rules.parameters import Parameter, index_by_name
from hopseal_broker.store.approvals import receipts
from hopseal_broker.store.approvals.receipts import ReceiptPage
from hopseal_broker.store.oauth import withdrawn_tokens


async def list_receipts(request: AgentRequest) -> ResponseBody:
    form = request.form
    cursor = int(form.get("cursor", "0"))
    since = int(form.get("since", "0"))
    should_revoke = form.get("revoke") == "true"
    if "token" in form:
        if "since" in form:
            raise InvalidRequest("since cannot be combined with token, whose list is always complete.")
        page = await _list_for_token(request, form["token"], should_revoke=should_revoke, after=cursor)
    elif should_revoke:
        raise InvalidRequest("revoke=true requires the token parameter.")
    else:
        await request.consume_credentials()
        store = request.broker.store
        page = await store.read(receipts.list_for_asker, request.agent_id, since=since, after=cursor)
    return {"receipts": page.receipts, "cursor": str(page.last_position), "more": page.has_more}


async def _list_for_token(request: AgentRequest, token: str, *, should_revoke: bool, after: int) -> ReceiptPage:
    """Raises `InvalidGrant` if `token` cannot be resolved, since an empty list would mean that nothing was paid."""
    try:
        try:
            issued_token = await issued_tokens.resolve_token(request, token)
        except UnknownKey:
            page = await _list_for_withdrawn_key(request, token, after=after)
        else:
            if should_revoke:
                page = await request.write(_revoke_and_list, issued_token, after=after, now=request.now)
            else:
                await request.consume_credentials()
                page = await request.broker.store.read(issued_token.list_receipts, after=after)
    except InvalidToken as error:
        raise InvalidGrant(f"{error} Its receipts cannot be listed.") from None
    if page is None:
        raise InvalidGrant("The token has no record at the broker, so its receipts cannot be listed.")
    return page


def _revoke_and_list(
    connection: Connection, issued_token: IssuedToken, *, after: int, now: float
) -> ReceiptPage | None:
    """Runs in one transaction, so each approval below the token is either listed or cancelled."""
    issued_token.revoke(connection, now=now)
    return issued_token.list_receipts(connection, after=after)


async def _list_for_withdrawn_key(request: AgentRequest, token: str, *, after: int) -> ReceiptPage | None:
    """Lists the receipts below a token whose signing key was deleted.

    `hopseal key rotate --now` deletes the keys and ends every chain, but clients still need their receipts.

    No claim is trusted: `jti` only selects a record, and the record must name the authenticated client. That client
    could list the same receipts before the rotation. Nothing is written, since the chain has already ended.
    """
    store = request.broker.store
    token_id = jose.get_text_claim(jose.parse_unverified_claims(token), "jti")
    await request.consume_credentials()
    if await store.read(withdrawn_tokens.find_client_id, token_id, now=request.now) != request.agent_id:
        raise InvalidToken("is signed with an unknown key")
    return await store.read(receipts.list_below_token, token_id, after=after)


ENDPOINT = EndpointDeclaration(
    path=paths.RECEIPTS,
    handler=list_receipts,
    summary="List the receipts below a token, or the caller's own",
    description=(
        "With token, the receipts of redeemed approvals below it. Without token, the caller's own redemptions. "
        "A token that is unknown or cannot be verified is an error, so an empty list means that nothing was paid."
    ),
    parameters=index_by_name(
        Parameter(
            "token",
            "A hop, lease, auth_req_id or approval token issued to the caller, even if expired or revoked. "
            "The originating client's lease covers the chain.",
        ),
        Parameter(
            "revoke",
            "true revokes token as the revocation endpoint does, in the same commit, so the list is final.",
            choices=("true", "false"),
        ),
        # Both patterns keep a position within a signed 64-bit column.
        Parameter(
            "since",
            "Only without token: the earliest redemption time, in Unix seconds.",
            pattern="[0-9]{1,12}",
            error_description="since must be a whole number of Unix seconds, of at most 12 digits.",
        ),
        Parameter(
            "cursor",
            "From the previous response. Repeat the other parameters.",
            pattern="[0-9]{1,18}",
            error_description="cursor must be the cursor of an earlier response from this endpoint.",
        ),
    ),
    errors=(InvalidGrant, UnauthorizedClient),
)
