"""Loopback mocks of browsers, push services and webhooks."""

import asyncio
import base64
import json
import secrets
from collections import defaultdict

import http_ece
import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from sqlalchemy import select
from starlette.requests import Request
from starlette.responses import Response

from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Push

PUBLIC_ADDRESS = "93.184.216.34"  # The stub resolver's result. Nothing connects to it.


def encode_base64url(raw):
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


class Browser:
    """A push subscription and its private key."""

    def __init__(self, host="push.test"):
        self._key, self._auth = ec.generate_private_key(ec.SECP256R1()), secrets.token_bytes(16)
        point = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        self.path = f"/send/{secrets.token_hex()}"
        self.form = {
            "endpoint": f"https://{host}{self.path}",
            "p256dh": encode_base64url(point),
            "auth": encode_base64url(self._auth),
        }

    @classmethod
    async def subscribe(cls, user, **options):
        browser = cls(**options)
        browser.id = (await user.post("/devices", browser.form)).json()["id"]
        return browser

    def decrypt(self, body):
        return json.loads(http_ece.decrypt(body, private_key=self._key, auth_secret=self._auth))


class PushReceiver:
    """A push service or webhook. `responses` queues each path's statuses; an Event delays a 200 until it is set."""

    def __init__(self):
        self.requests, self.responses = defaultdict(asyncio.Queue), defaultdict(list)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request, responses = Request(scope, receive), self.responses[scope["path"]]
            self.requests[scope["path"]].put_nowait((request.headers, await request.body()))
            status = responses.pop(0) if responses else 200
            if isinstance(status, asyncio.Event):
                await status.wait()
                status = 200
            status, extra_headers = status if isinstance(status, tuple) else (status, {})
            headers = {"Location": "/moved", "Set-Cookie": "a=b"} | extra_headers
            await Response(status_code=status, headers=headers)(scope, receive, send)

    async def wait_for_request(self, path):
        return await asyncio.wait_for(self.requests[path].get(), 30)


class LoopbackTransport(httpx.AsyncHTTPTransport):
    """The inner transport of a PublicTransport. It reroutes every allowed request to the receiver."""

    def __init__(self, port):
        super().__init__()
        self.port, self.addresses = port, []

    async def handle_async_request(self, request):
        self.addresses.append(request.url.host)
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self.port)
        return await super().handle_async_request(request)


async def list_queued_pushes(broker):
    return await broker.broker.store.read(rows.fetch_rows, Push, select(rows.get_table(Push)))


async def wait_for_queue(broker, predicate):
    async with asyncio.timeout(30):
        while not predicate(await list_queued_pushes(broker)):
            await asyncio.sleep(0.01)


async def wait_for_empty_queue(broker):
    await wait_for_queue(broker, lambda queue: not queue)
