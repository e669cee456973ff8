"""`TokenSource`: an agent's credential in a chain, which is the hop that it received and later a lease."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

from hopseal.client.agent import Agent
from hopseal.errors import BrokerError, BrokerUnavailable, HopsealError, NoCaller
from hopseal.wire import constants, jose
from hopseal.wire.tokens import Hop

log = logging.getLogger(__name__)

# A hop never outlives its source, so an older source would leave the callee too little time to take its own lease.
MIN_SOURCE_SECONDS = 15
ENSURE_LEASE_TIMEOUT_SECONDS = 2
OUTAGE_RETRY_SECONDS = 1
MAX_BACKOFF_EXPONENT = 6
# Timers use the monotonic clock, which ignores a suspended host and a changed system time. Expiry does not.
MAX_TIMER_SECONDS = 60


class TokenSource:
    """A verified hop that is addressed to this agent.

    It is exchanged for a lease at its half-life, or when a pause begins. The lease is renewed at its own half-life,
    which the broker allows only while an approval below the hop needs it.
    """

    def __init__(self, agent: Agent, hop: Hop, token: str) -> None:
        self.agent = agent
        self.hop = hop
        self.chain_id = hop.chain_id
        self.scopes = hop.scopes
        self._token = token
        self._lease: str | None = None
        self._expires_at = hop.expires_at  # The hop's expiry, and later the lease's.
        self._refresh_at = _compute_refresh_time(hop.expires_at)
        self._lock = asyncio.Lock()
        self._refresh_timer: asyncio.TimerHandle | None = None
        self._refresh_task: asyncio.Task[None] | None = None
        self._failed_renewal_count = 0
        self._is_released = False

    @classmethod
    def restore(cls, agent: Agent, token: str, lease: str | None) -> Self:
        """Restore the source of an interrupted execution. Both tokens were verified before they were stored."""
        claims = jose.parse_unverified_claims(token)
        source = cls(agent, Hop.from_claims(claims, audience=claims["aud"], now=claims["iat"]), token)
        if lease:
            source._set_lease(lease)
        return source

    @property
    def token(self) -> str:
        return self._token

    @property
    def lease(self) -> str | None:
        """The latest lease, which may have expired. Every renewal has the same `jti`, so any copy revokes all."""
        return self._lease

    @property
    def is_leasing(self) -> bool:
        return self._lease is not None or self._lock.locked()

    def fork(self) -> Self:
        """Return a source for the same hop with its own lease, for work that has a separate lifetime."""
        return type(self)(self.agent, self.hop, self._token)

    def watch(self, on_revoked: Callable[[], object], *, is_stream: bool = False) -> Callable[[], None]:
        """Call `on_revoked` if the hop is revoked. Return a function that removes the watch."""
        feed = self.agent._broker.feed
        kid = jose.parse_unverified_header(self._token).get("kid")
        watch = feed.watch(self.hop, kid, on_revoked, is_stream=is_stream)
        return partial(feed.unwatch, watch)

    async def get_credential(self) -> str:
        """Return the lease, or the hop if there is none. First obtain or renew the lease if that is due."""
        async with self._lock:
            if self._is_released:
                raise NoCaller("The work that this token was for has ended.")
            if self._has_unexpired_lease():
                with contextlib.suppress(BrokerError, BrokerUnavailable):  # The current lease is still usable.
                    await self._refresh_lease_if_due(retry_delays=())
            if not self._has_unexpired_lease():
                await self._refresh_lease_if_due(retry_delays=None)
            return self._lease or self._token

    async def build_grant(self) -> dict[str, str]:
        """Return the token request for the next hop, without its target."""
        await self.get_credential()
        return self._build_exchange_form() if self._lease is None else build_lease_grant(self._lease)

    async def ensure_lease(self) -> None:
        """Obtain the lease now, so that a broker outage during a pause cannot outlast the hop.

        It waits for one attempt, for at most ENSURE_LEASE_TIMEOUT_SECONDS, and raises no HopsealError. During an
        outage the attempts continue in the background.
        """
        if self._is_released:
            return
        if self._lease is None:
            self._refresh_at = min(self._refresh_at, time.time())
        self._start_refresh_if_due()
        if self._lease is None and self._refresh_task:
            await asyncio.wait([self._refresh_task], timeout=ENSURE_LEASE_TIMEOUT_SECONDS)

    async def require_live(self) -> None:
        """Obtain or renew the lease now. Raise BrokerError if the hop was revoked, or can no longer be used."""
        async with self._lock:
            self._refresh_at = 0
            try:
                await self._refresh_lease_if_due(retry_delays=None)
            except BrokerError as error:  # The broker checks for a revocation first.
                if error.answer.get("reason") != "not_renewable" or not self._has_unexpired_lease():
                    raise

    def schedule_lease_refresh(self) -> None:
        """Obtain and renew the lease in the background, so that the credential does not expire while it is idle."""
        self._schedule_refresh(self._refresh_at - time.time())

    def cancel_lease_refresh(self) -> None:
        for timer_or_task in (self._refresh_timer, self._refresh_task):
            if timer_or_task:
                timer_or_task.cancel()
        self._refresh_timer = self._refresh_task = None

    async def release(self) -> None:
        self._is_released = True
        self.cancel_lease_refresh()
        if self._lease:
            with contextlib.suppress(HopsealError):  # Only this process has the lease, and it no longer uses it.
                await self.agent._broker.revoke(self._lease)

    def _has_unexpired_lease(self) -> bool:
        return self._lease is not None and time.time() < self._expires_at

    def _build_exchange_form(self) -> dict[str, str]:
        return {
            "grant_type": constants.TOKEN_EXCHANGE,
            "subject_token": self._lease or self._token,
            "subject_token_type": constants.REFRESH_TOKEN if self._lease else constants.ACCESS_TOKEN,
        }

    async def _refresh_lease_if_due(self, *, retry_delays: Iterable[float] | None) -> None:
        """Obtain or renew the lease. The caller holds `_lock`. If `retry_delays` is None, use the default delays."""
        if time.time() < self._refresh_at:
            return
        form = {**self._build_exchange_form(), "requested_token_type": constants.REFRESH_TOKEN}
        try:
            response = await self.agent._broker.post("token_endpoint", form, delays=retry_delays)
        except BrokerError:
            if self._lease:  # An approval may yet be requested below the hop, and then renewal is allowed.
                self._refresh_at = _compute_refresh_time(self._expires_at)
            raise
        self._set_lease(str(response["access_token"]))

    def _set_lease(self, lease: str) -> None:
        self._lease = lease
        self._failed_renewal_count = 0
        self._expires_at = jose.get_time_claim(jose.parse_unverified_claims(self._lease), "exp")
        expires_with_chain = self._expires_at >= self.hop.chain_expires_at
        self._refresh_at = math.inf if expires_with_chain else _compute_refresh_time(self._expires_at)

    def _schedule_refresh(self, delay: float) -> None:
        if self._refresh_timer:
            self._refresh_timer.cancel()
        if delay < math.inf:
            loop = asyncio.get_running_loop()
            self._refresh_timer = loop.call_later(min(delay, MAX_TIMER_SECONDS), self._start_refresh_if_due)

    def _start_refresh_if_due(self) -> None:
        if time.time() < self._refresh_at:
            self.schedule_lease_refresh()
        elif self._refresh_task is None or self._refresh_task.done():
            self._refresh_task = asyncio.create_task(self._refresh_in_background())

    async def _refresh_in_background(self) -> None:
        try:
            async with self._lock:
                await self._refresh_lease_if_due(retry_delays=())
        except BrokerUnavailable as error:
            # An expired lease can still be renewed, but an expired hop cannot be exchanged.
            if time.time() < (self.hop.chain_expires_at if self._lease else self.hop.expires_at):
                delay = OUTAGE_RETRY_SECONDS * 2 ** min(self._failed_renewal_count, MAX_BACKOFF_EXPONENT)
                self._schedule_refresh(max(delay, error.retry_after))
            if self._lease:  # Thousands of paused tasks may be renewing, and none of them is urgent.
                self._failed_renewal_count += 1
            return
        except BrokerError as error:
            if error.answer.get("reason") != "not_renewable":
                log.warning("Could not take or renew a lease in chain %s. %s", self.chain_id, error)
                return
        # Otherwise the lease is about to expire and was not extended. `get_credential` tries again on demand.
        if time.time() < self._refresh_at:
            self.schedule_lease_refresh()


def _compute_refresh_time(expires_at: int) -> float:
    """Return the time halfway to `expires_at`, but at least MIN_SOURCE_SECONDS before it."""
    return expires_at - max((expires_at - time.time()) / 2, MIN_SOURCE_SECONDS)


def build_lease_grant(lease: str) -> dict[str, str]:
    return {"grant_type": "refresh_token", "refresh_token": lease}
