"""Delivers queued notifications. Every worker runs a dispatcher, and one of them claims each row."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable

from hopseal_broker.config import Config
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.notifications.apprise_channel import AppriseChannel
from hopseal_broker.notifications.message import DeliveryFailed, Message, Outcome, PushRejected
from hopseal_broker.notifications.push_subscription import Subscription
from hopseal_broker.notifications.web_push_channel import WebPushChannel
from hopseal_broker.observability import metrics
from hopseal_broker.store import Store
from hopseal_broker.store.approvals import notification_queue
from hopseal_broker.store.engine.database import DatabaseUnavailable

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 256
CLAIM_BATCH_SIZE = 64
SEND_TIMEOUT_SECONDS = 20  # Shorter than CLAIM_SECONDS, so that two workers never send one push concurrently.
FIRST_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 60
# An approval can be pending for days. After about an hour of failures, its push is retried less often.
FAST_RETRY_COUNT = 60
MAX_SLOW_RETRY_SECONDS = 900
SHUTDOWN_TIMEOUT_SECONDS = 2


class Dispatcher:
    def __init__(self, config: Callable[[], Config], store: Store, vault: Vault, web_push: WebPushChannel) -> None:
        self._get_config = config
        self._store = store
        self._vault = vault
        self._web_push = web_push
        self._apprise = AppriseChannel(threads=MAX_IN_FLIGHT)
        self._in_flight: dict[asyncio.Task[None], str] = {}
        self._retry_times: dict[str, float] = {}  # When each destination's Retry-After expires.

    async def run(self) -> None:
        try:
            with self._store.watchers.watch(notification_queue.TOPIC) as watch:
                while True:
                    try:
                        delay_seconds = await self._start_due_deliveries()
                    except DatabaseUnavailable as error:
                        log.warning("Could not read the notification queue: %s", error)
                        delay_seconds = 1
                    await watch.wait(delay_seconds)
        finally:
            await self._shut_down()

    async def _start_due_deliveries(self) -> float:
        """Returns the seconds until the next poll. Idle workers also poll, to recover a dead worker's claims."""
        in_flight_counts = Counter(self._in_flight.values())
        capacity = MAX_IN_FLIGHT - len(self._in_flight)
        due_at = await self._store.read(notification_queue.get_next_due_time, in_flight_counts) if capacity else None
        if due_at is None:
            return notification_queue.CLAIM_SECONDS
        if (delay_seconds := due_at - time.time()) > 0:
            return min(delay_seconds, notification_queue.CLAIM_SECONDS)
        claims = await self._store.write(
            notification_queue.claim_notifications,
            in_flight_counts,
            limit=min(capacity, CLAIM_BATCH_SIZE),
            now=time.time(),
        )
        for push in claims:
            task = asyncio.create_task(self._deliver(push))
            self._in_flight[task] = push.destination
            task.add_done_callback(self._handle_delivery_end)
        return 0

    def _handle_delivery_end(self, task: asyncio.Task[None]) -> None:
        del self._in_flight[task]
        self._store.watchers.wake(notification_queue.TOPIC)
        if not task.cancelled() and (error := task.exception()):
            log.warning("Could not record a delivery result, so the push will be sent again: %s", type(error).__name__)

    async def _deliver(self, push: notification_queue.Claim) -> None:
        if (retry_at := self._retry_times.get(push.destination, 0)) > time.time():
            await self._store.write(notification_queue.schedule_retry, push, at=retry_at)
            return
        try:
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                outcome = await self._send(push)
        except Exception as error:
            _log_failure(push, error)
            await self._record_failure(push, error)
        else:
            await self._store.write(
                notification_queue.complete_notification, push, device_is_gone=outcome is Outcome.GONE
            )

    async def _record_failure(self, push: notification_queue.Claim, error: Exception) -> None:
        if isinstance(error, PushRejected):
            await self._store.write(notification_queue.complete_notification, push, device_is_gone=False)
            return
        now = time.time()
        retry_after = error.retry_after if isinstance(error, DeliveryFailed) else 0
        if retry_after:
            self._retry_times = {key: retry_at for key, retry_at in self._retry_times.items() if retry_at > now}
            self._retry_times[push.destination] = now + retry_after
        await self._store.write(
            notification_queue.schedule_retry, push, at=now + max(retry_after, _compute_backoff(push.attempt))
        )

    async def _send(self, push: notification_queue.Claim) -> Outcome:
        config = self._get_config()
        approval_count = len(push.approval_ids)
        path = "/inbox" if approval_count > 1 else f"/approvals/{push.approval_id}"
        message = Message(config.get_agent_name(push.asker), config.url(path), push.expires_at, approval_count)
        if push.subscription:
            subscription = Subscription.decrypt(self._vault, push.principal, push.subscription)
            return await self._web_push.send(subscription, message, contact=config.notify.contact)
        if url := config.notify.list_urls(push.principal, push.email).get(push.destination):
            return await self._apprise.send(url, message)
        return Outcome.GONE

    async def _shut_down(self) -> None:
        """Cancels deliveries that exceed `SHUTDOWN_TIMEOUT_SECONDS`. They are retried when their claims expire."""
        if self._in_flight:
            _, unfinished_tasks = await asyncio.wait(list(self._in_flight), timeout=SHUTDOWN_TIMEOUT_SECONDS)
            for task in unfinished_tasks:
                task.cancel()
            await asyncio.gather(*unfinished_tasks, return_exceptions=True)
        self._apprise.close()


def _log_failure(push: notification_queue.Claim, error: Exception) -> None:
    # The message of any other exception may contain the destination's URL.
    description = str(error) if isinstance(error, DeliveryFailed) else type(error).__name__
    metrics.PUSH_FAILURES.labels("web_push" if push.subscription else "apprise").inc()
    destination = "a device" if push.subscription else push.destination
    log.warning(
        "Push attempt %d for approval %s to %s failed: %s", push.attempt, push.approval_id, destination, description
    )


def _compute_backoff(attempt: int) -> float:
    """Returns an exponential delay with jitter, so that simultaneous failures are not retried simultaneously."""
    delay_limit = MAX_RETRY_SECONDS if attempt <= FAST_RETRY_COUNT else MAX_SLOW_RETRY_SECONDS
    max_delay = min(FIRST_RETRY_SECONDS * 2.0 ** min(attempt - 1, 16), delay_limit)
    return max_delay * secrets.SystemRandom().uniform(0.75, 1)
