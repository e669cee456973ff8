"""Clients that run chains in a loop, retry every failure, and keep using tokens that they have revoked."""

import asyncio
import itertools
import json
from functools import partial
from typing import NamedTuple

import httpx

from hopseal_broker.testing.person import PageRequestRejected
from tests.support.sample_config import PAYMENT
from tests.support.signing import decode_claims

RESPONSE_DROP_RATE = 0.05
BUDGET_CENTS = 100_00
AMOUNTS_CENTS = (30_00, 45_00, 60_00)  # Three requests seldom fit the budget.


class IssuedToken(NamedTuple):
    token: str
    lineage: tuple[str, ...]


def _format_euros(cents):
    return f"{cents // 100}.{cents % 100:02}"


class Client:
    def __init__(self, oauth, user, history, random):
        self._oauth = oauth
        self._user = user
        self._history = history
        self._random = random
        self._keys = (f"key-{index}" for index in itertools.count())

    async def run(self, stop_event):
        while not stop_event.is_set():
            await self._run_chain()

    async def _run_chain(self):
        budget = json.dumps([{"type": "budget", "amount": _format_euros(BUDGET_CENTS), "currency": "EUR"}])
        started = await self._call(
            "start", (), partial(self._oauth.start, authorization_details=budget), amount=BUDGET_CENTS
        )
        assert started, self._history.counts
        claims = decode_claims(started["access_token"])
        chain = IssuedToken(started["refresh_token"], (claims["txn"],))
        first_hop = IssuedToken(started["access_token"], (claims["txn"], claims["jti"]))
        await asyncio.gather(*(self._run_branch(chain, first_hop) for _ in range(3)))

    async def _run_branch(self, chain, first_hop):
        """Extends the chain to payments. `revocable` lists each token on the path, with the agent that can revoke
        it.
        """
        oauth = self._oauth
        source = first_hop
        revocable = [("app", chain), ("app", first_hop)]
        for caller, callee in (("travel", "booking"), ("booking", "payments")):
            request_hop = oauth.exchange
            if self._random.random() < 0.3:
                source = await self._derive_token("lease", source, partial(oauth.take_lease, caller, source.token))
                if not source:
                    return
                request_hop = oauth.refresh
                revocable.append((caller, source))
            repeat_hop = partial(self._derive_token, "hop", source, partial(request_hop, caller, source.token, callee))
            source = await repeat_hop()
            if not source:
                return
            revocable.append((caller, source))
        await self._pay(source, revocable, repeat_hop)

    async def _pay(self, hop, revocable, repeat_hop):
        amount = self._random.choice(AMOUNTS_CENTS)
        details, key = PAYMENT | {"amount": _format_euros(amount)}, next(self._keys)
        send = partial(self._oauth.request_approval, hop.token, details, request_key=key)
        request_approval = partial(self._call, "request_approval", hop.lineage, send, key=key, amount=amount)
        approval = await request_approval()
        if not approval:
            return
        notice = decode_claims(approval["notice"])
        lineage = (*hop.lineage, notice["approval_id"])
        await self._call("approve", lineage, partial(self._approve, notice["url"]))
        # An auth_req_id yields one token. If that was lost, the same request_key gets another.
        while not (token_response := await self._call("poll", lineage, partial(self._oauth.poll, approval))):
            approval = await request_approval()
            if not approval or approval["approval_state"] != "approved":
                return

        def redeem(key):
            send = partial(self._oauth.redeem, token_response["access_token"], details, key)
            return self._call("redeem", lineage, send, key=key, amount=amount)

        async def revoke():
            agent, target = self._random.choice(
                [*revocable, ("payments", IssuedToken(approval["auth_req_id"], lineage))]
            )
            operation = "cancel" if agent == "payments" else "revoke"
            assert await self._call(operation, target.lineage, partial(self._oauth.revoke, agent, target.token)) == {}
            await asyncio.gather(repeat_hop(), request_approval(), redeem(next(self._keys)))

        revocation_timing = self._random.choices(["before", "during", "after", "never"], [2, 2, 1, 5])[0]
        if revocation_timing == "before":
            await revoke()
        repeated_key, competing_key = next(self._keys), next(self._keys)
        requests = [redeem(repeated_key), redeem(competing_key), redeem(repeated_key)]
        if revocation_timing == "during":
            requests.append(revoke())
        await asyncio.gather(*requests)
        if revocation_timing == "after":
            await revoke()
            await redeem(repeated_key)

    async def _derive_token(self, operation, source, send):
        if body := await self._call(operation, source.lineage, send):
            return IssuedToken(body["access_token"], (*source.lineage, decode_claims(body["access_token"])["jti"]))
        return None

    async def _approve(self, url):
        try:
            await self._user.approve(url)
        except PageRequestRejected as error:
            # A page that has no Approve button comes with a 200.
            return httpx.Response(409 if error.status == 200 else error.status, json={"error": error.code})
        return httpx.Response(200, json={})

    async def _call(self, operation, lineage, send, **attributes):
        """Retries until the response is final. Returns its body, or None for an error response."""
        for attempt in itertools.count():
            await asyncio.sleep(min(attempt * 0.05, 0.4))
            call = self._history.record_request(operation, lineage, **attributes)
            try:
                response = await send()
            except httpx.TransportError:
                continue
            # Recorded before the simulated drop, because the invariants cover lost responses too.
            self._history.record_response(
                call, response.status_code, {} if response.is_server_error else response.json()
            )
            if self._random.random() < RESPONSE_DROP_RATE:
                self._history.counts["dropped responses"] += 1
            elif not response.is_server_error and response.status_code != 429:
                return call.body if response.is_success else None
        return None
