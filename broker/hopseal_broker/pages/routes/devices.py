"""Registers, renews and removes Web Push subscriptions."""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from hopseal_broker.notifications.push_subscription import Subscription, compute_device_id
from hopseal_broker.pages.context import CurrentSession, FormBody, OptionalSession, PageContext, PageContextDependency
from hopseal_broker.store.models import Device, UserSession
from hopseal_broker.store.users import devices as device_store

router = APIRouter()

# The first match wins, because a User-Agent also names the browsers that it derives from.
_BROWSERS = {"Edg": "Edge", "Firefox": "Firefox", "Samsung": "Samsung Internet", "Chrome": "Chrome", "Safari": "Safari"}
_SYSTEMS = ("iPhone", "iPad", "Android", "Windows", "Mac", "Linux")


@dataclass(frozen=True, slots=True)
class DeviceListing:
    id: str
    original_id: str
    label: str
    added_date: str


async def load_device_listing(page_context: PageContext, session: UserSession) -> list[DeviceListing]:
    """Returns the `devices` variable of devices.html."""
    return [
        DeviceListing(
            device.id,
            device.original_id or device.id,
            device.label,
            datetime.fromtimestamp(device.created_at, UTC).date().isoformat(),
        )
        for device in await page_context.store.read(device_store.list_devices, session.principal)
    ]


@router.get("/devices")
async def get_subscription_state(page_context: PageContextDependency, session: OptionalSession) -> Response:
    """Returns the VAPID public key and the user's device IDs, for push.js."""
    devices = await load_device_listing(page_context, session) if session else []
    return JSONResponse({"key": page_context.broker.web_push.public_key, "devices": [device.id for device in devices]})


@router.post("/devices")
async def add_device(page_context: PageContextDependency, session: CurrentSession, form: FormBody) -> Response:
    subscription = Subscription(form["endpoint"], form["p256dh"], form["auth"])
    device = Device(
        id=subscription.id,
        principal=session.principal,
        label=_derive_device_label(page_context.request.headers.get("user-agent", "")),
        sealed=subscription.encrypt(page_context.broker.vault, session.principal),
        created_at=int(time.time()),
    )
    await page_context.store.write(device_store.add_device, device, session)
    return JSONResponse({"id": device.id})


@router.post("/devices/renew")
async def renew_subscription(page_context: PageContextDependency, form: FormBody) -> Response:
    """A browser renews in the background, often with no session. The old `auth` secret authenticates it."""
    subscription = Subscription(form["endpoint"], form["p256dh"], form["auth"])
    old_device = await page_context.store.read(
        device_store.get_device, compute_device_id(form["old_endpoint"], form["old_auth"])
    )
    device = Device(
        id=subscription.id,
        principal=old_device.principal,
        label=old_device.label,
        sealed=subscription.encrypt(page_context.broker.vault, old_device.principal),
        created_at=old_device.created_at,
        original_id=old_device.original_id or old_device.id,
    )
    await page_context.store.write(device_store.renew_device, old_device.id, device)
    return JSONResponse({"id": device.id})


@router.post("/devices/{device_id}/remove")
async def remove_device(page_context: PageContextDependency, session: CurrentSession, device_id: str) -> Response:
    if re.fullmatch(r"[0-9a-f]{64}", device_id):
        await page_context.store.write(device_store.remove_device, device_id, principal=session.principal)
    return page_context.redirect("/account")


def _derive_device_label(user_agent: str) -> str:
    """Builds a label from fixed strings, so that no text from `user_agent` is stored."""
    browser = next((name for token, name in _BROWSERS.items() if token in user_agent), "A browser")
    for system in _SYSTEMS:
        if system in user_agent:
            return f"{browser} on {system}"
    return browser
