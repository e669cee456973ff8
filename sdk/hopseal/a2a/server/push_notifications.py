"""Sends webhooks: to public https addresses only, each with its own token, and only while its hop is valid."""

import asyncio
import logging
import secrets

import httpx
from a2a.server.tasks import PushNotificationConfigStore, PushNotificationEvent, PushNotificationSender
from a2a.types import TaskPushNotificationConfig
from a2a.utils.errors import InvalidParamsError
from a2a.utils.proto_utils import to_stream_response
from google.protobuf.json_format import MessageToDict

from hopseal.client.revocation_feed import RevocationFeed
from hopseal.http.ssrf import PublicTransport
from hopseal.server.state_store import Owner, StateStore
from hopseal.wire.jose import compute_digest
from hopseal.wire.tokens import Hop

log = logging.getLogger(__name__)

SEND_TIMEOUT_SECONDS = 5
MAX_WEBHOOKS_PER_TASK = 10


class WebhookSender(PushNotificationSender):
    def __init__(self, configs: PushNotificationConfigStore, feed: RevocationFeed, state_store: StateStore) -> None:
        self.transport = PublicTransport()
        self._configs, self._feed, self._state_store = configs, feed, state_store

    async def validate_config(self, config: TaskPushNotificationConfig, task_id: str) -> None:
        """Validate `config` before a2a-sdk stores it, and generate its token if it has no credential."""
        if (
            sum(other.id != config.id for other in await self._configs.get_info_for_dispatch(task_id))
            >= MAX_WEBHOOKS_PER_TASK
        ):
            raise InvalidParamsError(f"A task has at most {MAX_WEBHOOKS_PER_TASK} webhooks. Delete one first.")
        try:
            await self.transport.resolve_public_addresses(httpx.URL(config.url))
        except httpx.HTTPError, httpx.InvalidURL:  # The specific error would reveal the agent's network.
            raise InvalidParamsError("A webhook's URL must be https, at a public address.") from None
        if not (config.token or config.authentication.credentials):
            config.token = secrets.token_urlsafe(32)

    async def bind(self, task_id: str, config: TaskPushNotificationConfig, hop: Hop, owner: Owner) -> None:
        await self._state_store.put("webhook", _build_binding_key(task_id, config), hop.id, hop.chain_expires_at, owner)

    async def remove_revoked_bindings(self) -> None:
        for key, hop_id in (await self._state_store.list_entries("webhook")).items():
            if self._feed.is_revoked(hop_id):
                await self._state_store.delete("webhook", key)

    async def send_notification(self, task_id: str, event: PushNotificationEvent) -> None:
        configs = await self._configs.get_info_for_dispatch(task_id)
        await asyncio.gather(*(self._send(task_id, config, event) for config in configs))

    async def _send(self, task_id: str, config: TaskPushNotificationConfig, event: PushNotificationEvent) -> None:
        hop_id = await self._state_store.get("webhook", _build_binding_key(task_id, config))
        if hop_id is None or self._feed.is_revoked(hop_id):
            return
        headers = {"X-A2A-Notification-Token": config.token} if config.token else {}
        if credentials := config.authentication.credentials:
            headers["Authorization"] = f"{config.authentication.scheme} {credentials}"
        try:
            # With no client there is no redirect, cookie or logged URL, and the response body is never read.
            request = httpx.Request("POST", config.url, headers=headers, json=MessageToDict(to_stream_response(event)))
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                response = await self.transport.handle_async_request(request)
                await response.aclose()
            failure = "" if response.is_success else f"answered {response.status_code}"
        except (httpx.HTTPError, TimeoutError, ValueError) as error:
            failure = f"failed with {type(error).__name__}"
        if failure:
            log.warning("A webhook of task %s %s", task_id, failure)


def _build_binding_key(task_id: str, config: TaskPushNotificationConfig) -> str:
    return compute_digest(repr((task_id, config.url, config.token, config.authentication.credentials)))
