"""The demo's user: scripted with a software passkey, or interactive in a browser."""

import asyncio
import webbrowser
from typing import Protocol

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from hopseal_broker.store.users import passkeys
from hopseal_broker.testing import LocalBroker


class DemoUser(Protocol):
    async def enrol(self) -> None: ...

    async def allow(self, consent_url: str) -> str:
        """Allows the authorization request, and returns the app's callback URL with the code."""

    async def decide_approval(self, approval_url: str) -> None: ...


class ScriptedUser:
    def __init__(self, broker: LocalBroker) -> None:
        self._broker = broker

    async def enrol(self) -> None:
        self._person = await self._broker.person("alice")
        await self._person.sign_out()
        await self._person.sign_in()

    async def allow(self, consent_url: str) -> str:
        return await self._person.allow(consent_url)

    async def decide_approval(self, approval_url: str) -> None:
        await self._person.approve(await self._person.wait_for_next_request())


class InteractiveUser:
    def __init__(self, broker: LocalBroker) -> None:
        self._broker = broker

    async def enrol(self) -> None:
        await _open_browser("Create your passkey", await self._broker.invite("alice"))
        # Enrolment publishes no change event, so poll for it.
        while not await self._broker.broker.store.read(passkeys.has_passkey, "local|alice"):  # noqa: ASYNC110
            await asyncio.sleep(0.2)

    async def allow(self, consent_url: str) -> str:
        callback_urls: asyncio.Queue[str] = asyncio.Queue()

        async def handle_callback(request: Request) -> Response:
            callback_urls.put_nowait(str(request.url))
            return RedirectResponse(self._broker.config.url("/inbox"), 303)

        await self._broker.host("app", Starlette(routes=[Route("/callback", handle_callback)]))
        await _open_browser("Allow the app", consent_url)
        return await callback_urls.get()

    async def decide_approval(self, approval_url: str) -> None:
        print(f"   Approve or deny it in your inbox, or at {approval_url}", flush=True)


async def _open_browser(label: str, url: str) -> None:
    print(f"   {label}: {url}", flush=True)
    await asyncio.to_thread(webbrowser.open, url)
