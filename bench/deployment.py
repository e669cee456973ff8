"""A `hopseal serve` process configured with the trip example's agents, and a method for each protocol step."""

import asyncio
import contextlib
import json
import resource
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hopseal
from bench.load import Client, send_requests
from hopseal.wire import constants
from hopseal_broker.broker import Broker
from hopseal_broker.demo.trip_scenario import AGENTS, SCOPES
from hopseal_broker.testing import LocalBroker, Person
from hopseal_trip.payments import PRICE
from tests.support.processes import find_free_port, run_replica

DETAILS = json.dumps([PRICE.to_wire()])


def get_resident_megabytes(process_id: int) -> float:
    return int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


class Deployment:
    def __init__(self, local_broker: LocalBroker, pid: int) -> None:
        self.local_broker = local_broker
        self.pid = pid
        self.port = urlsplit(local_broker.issuer).port or 0

    def create_client(self, agent_id: str) -> Client:
        return Client(agent_id, self.local_broker.keys[agent_id], self.local_broker.issuer)

    def get_memory_megabytes(self) -> float:
        """Returns the broker's resident memory."""
        return get_resident_megabytes(self.pid)

    async def create_first_hops(self, count: int) -> list[str]:
        """Returns `count` hops to travel, each in a new chain."""
        app = self.create_client("app")
        form = {"grant_type": "client_credentials", "resource": self.local_broker.url("travel")}
        result = await send_requests(self.port, [app.build_request(form) for _ in range(count)])
        return [response["access_token"] for response in result.json_bodies]

    async def start_chain(self, user: Person, budget: hopseal.Budget | None = None) -> hopseal.Chain:
        app, redirect_uri = self.local_broker.agent("app"), f"{self.local_broker.url('app')}/callback"
        login = await hopseal.Chain.begin_login(
            app, self.local_broker.url("travel"), redirect_uri=redirect_uri, budget=budget
        )
        return await hopseal.Chain.finish_login(app, login.saved, await user.allow(login.url))

    async def exchange_hop(self, caller: str, source: str, callee: str) -> str:
        form = {"subject_token": source, "subject_token_type": constants.ACCESS_TOKEN, "audience": callee}
        response = await self.local_broker.agent(caller)._broker.post(
            "token_endpoint", {"grant_type": constants.TOKEN_EXCHANGE, **form}
        )
        return str(response["access_token"])

    async def create_payments_hop(self, chain: hopseal.Chain) -> str:
        travel_hop = await chain.auth(self.local_broker.url("travel")).token()
        booking_hop = await self.exchange_hop("travel", travel_hop, "booking")
        return await self.exchange_hop("booking", booking_hop, "payments")

    async def request_approval(self, hop: str) -> dict[str, Any]:
        form = {"login_hint_token": hop, "authorization_details": DETAILS}
        return await self.local_broker.agent("payments")._broker.post("backchannel_authentication_endpoint", form)

    async def request_approvals(self, hop: str, count: int) -> list[dict[str, Any]]:
        payments, form = self.create_client("payments"), {"login_hint_token": hop, "authorization_details": DETAILS}
        return (
            await send_requests(self.port, [payments.build_request(form, "/backchannel") for _ in range(count)])
        ).json_bodies

    async def poll_approval_token(self, approval: dict[str, Any], seconds: int = 0) -> str:
        form = {"grant_type": constants.CIBA, "auth_req_id": approval["auth_req_id"]}
        return str(
            (await self.local_broker.agent("payments")._broker.post("token_endpoint", form, wait=seconds))[
                "access_token"
            ]
        )

    async def redeem(self, token: str) -> None:
        form = {"token": token, "authorization_details": DETAILS, "idempotency_key": "bench"}
        await self.local_broker.agent("payments")._broker.post("approval_redemption_endpoint", form)


@contextlib.asynccontextmanager
async def deploy_broker(
    prepare: Callable[[LocalBroker], object] | None = None, **settings: Any
) -> AsyncIterator[Deployment]:
    """`prepare` may change the config file or the database before the process starts."""
    port = find_free_port()
    with tempfile.TemporaryDirectory(prefix="hopseal-bench-") as directory:
        overrides = {"app": {"acts_alone": True}, **settings.pop("agents", {})}
        agents = {name: {**table, **overrides.get(name, {})} for name, table in AGENTS.items()}
        settings = {"agents": agents, "scopes": SCOPES, "issuer": f"http://localhost:{port}", **settings}
        local_broker = LocalBroker(Path(directory), **settings)
        # This instance serves no requests. It gives the benchmark direct access to the database.
        local_broker.broker = await asyncio.to_thread(Broker, local_broker.config)
        if prepare:
            prepare(local_broker)
        async with run_replica(local_broker.config_file, port=port, log=Path(directory, "log")) as process:
            try:
                yield Deployment(local_broker, process.pid)
            finally:
                await local_broker.__aexit__()
                await local_broker.broker.store.close()
