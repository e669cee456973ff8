"""Helpers for the tests of approvals and leases, which use a real broker over HTTP."""

import asyncio
import time

import httpx

import hopseal
from hopseal.client.approval_request import ApprovalProgress, ApprovalRequest, derive_request_key
from hopseal.client.token_source import TokenSource
from hopseal.wire.tokens import Hop
from hopseal_trip.payments import PRICE
from tests.support.signing import decode_claims


def create_token_source(broker, agent_id, token):
    hop = Hop.from_claims(decode_claims(token), audience=broker.url(agent_id), now=time.time())
    return TokenSource(broker.agent(agent_id), hop, token)


async def start_approval(broker, token, details=PRICE, key="order-1"):
    """Return the task that obtains the approval, and its notice, once it is pending."""
    token_source, notices = create_token_source(broker, "payments", token), asyncio.Queue()
    await token_source.ensure_lease()
    task = asyncio.create_task(
        ApprovalRequest(token_source, ApprovalProgress(derive_request_key(key), details.to_wire())).wait_for_receipt(
            notices.put
        )
    )
    return task, (await asyncio.wait_for(notices.get(), 30))[0]


async def get_outcome(awaitable):
    try:
        return await awaitable
    except hopseal.HopsealError as error:
        return error


def intercept_broker_requests(monkeypatch, interceptor):
    """Route each authenticated POST through `interceptor(path, form, send)`."""
    post = httpx.AsyncClient.post

    async def intercept(client, url, **options):
        if "client_id" not in (form := options.get("data") or {}):
            return await post(client, url, **options)
        return await interceptor(httpx.URL(url).path, form, lambda: post(client, url, **options))

    monkeypatch.setattr(httpx.AsyncClient, "post", intercept)
