"""Counts, logs and audits rejected requests. Audit writes are asynchronous and rate-limited."""

import asyncio
import logging
import time
from collections import Counter

from hopseal_broker.errors import OAuthError
from hopseal_broker.http.rate_limits import RateLimiter
from hopseal_broker.observability import metrics, request_context
from hopseal_broker.store import Store
from hopseal_broker.store.audit import entries as audit
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.models import AuditEntry

log = logging.getLogger(__name__)

# The limit applies to each error code, for each agent, each user, and all unauthenticated clients together.
MAX_ENTRIES_PER_SECOND = 2
BURST_SECONDS = 100
MAX_PENDING_ENTRIES = 10_000
SUMMARY_INTERVAL_SECONDS = 10
FLUSH_INTERVAL_SECONDS = 0.2
# These occur in normal protocol flows and normal browsing.
_IGNORED_CODES = frozenset({"authorization_pending", "use_dpop_nonce", "no_such_page", "signed_out"})


class ErrorRecorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._rate_limiter = RateLimiter(burst_seconds=BURST_SECONDS)
        self._pending_entries: list[AuditEntry] = []
        self._omitted_counts: Counter[tuple[str | None, str]] = Counter()
        self._flush_signal = change_events.Watch()

    def record_error(self, oauth_error: OAuthError) -> None:
        """Counts and logs `oauth_error`, and queues its audit entry for `run_flush_loop`."""
        code = oauth_error.code
        if code in _IGNORED_CODES or oauth_error.status == 405:
            return
        context = request_context.get_request_context()
        reason = oauth_error.members.get("reason")
        metrics.REJECTIONS.labels(code, reason or "").inc()
        source = f"{code} {context.agent or context.principal}"
        is_queue_full = len(self._pending_entries) >= MAX_PENDING_ENTRIES
        if is_queue_full or not self._rate_limiter.try_acquire(source, per_second=MAX_ENTRIES_PER_SECOND):
            self._omitted_counts[context.agent, code] += 1
            return
        attributes = {"error": code, "reason": reason, "address": context.address}
        level = logging.WARNING if oauth_error.status >= 500 else logging.INFO
        # The database's error text goes only to the log, never to the client or the audit entry.
        cause = oauth_error.__cause__
        message = str(cause) if isinstance(cause, DatabaseUnavailable) else oauth_error.description
        log.log(level, "Rejected a request: %s", message, extra={"attributes": attributes})
        entry = audit.build_entry(
            audit.REFUSED,
            now=time.time(),
            principal=context.principal,
            agent=context.agent,
            chain_id=context.chain_id,
            **attributes,
            description=oauth_error.description,
            trace_id=context.trace_id,
        )
        self._pending_entries.append(entry)
        self._flush_signal.wake()

    async def run_flush_loop(self) -> None:
        summarized_at = time.monotonic()
        try:
            while True:
                await self._flush_signal.wait(SUMMARY_INTERVAL_SECONDS)
                if time.monotonic() - summarized_at >= SUMMARY_INTERVAL_SECONDS:
                    self._summarize_omitted()
                    summarized_at = time.monotonic()
                await self._write_entries()
                await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
        finally:
            self._summarize_omitted()
            await self._write_entries()

    def _summarize_omitted(self) -> None:
        while self._omitted_counts and len(self._pending_entries) < MAX_PENDING_ENTRIES:
            (agent, code), count = self._omitted_counts.popitem()
            log.warning(
                "Rejected %d more requests from %s, omitted from the log: %s", count, agent or "other clients", code
            )
            self._pending_entries.append(
                audit.build_entry(audit.REFUSED, now=time.time(), agent=agent, error=code, omitted=count)
            )

    async def _write_entries(self) -> None:
        entries = self._pending_entries
        self._pending_entries = []
        try:
            if entries:
                await self._store.write(audit.add_entries, *entries)
        except DatabaseUnavailable:
            self._pending_entries[:0] = entries
            self._flush_signal.wake()
