"""The servers whose token exchange is measured: Hopseal and the peer."""

import asyncio
import contextlib
import itertools
import os
import shlex
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import httpx
import jwt

from bench import cores
from bench.deployment import Deployment
from bench.load import Client, LoadResult, send_requests
from hopseal.wire import constants
from hopseal.wire.jose import PrivateKey
from tests.support.processes import find_free_port, wait_until_listening


@dataclass
class ExchangeTarget:
    port: int
    app_client: Client
    callers: Sequence[tuple[Client, str]]  # Each client and its audience value, used round-robin.
    target: str
    first_port: int = 0  # The port on which chains start, if that is another process.

    def __post_init__(self) -> None:
        self._caller_cycle = itertools.cycle(self.callers)

    async def run_exchanges(self, count: int, *, connections: int = 32) -> LoadResult:
        """Times `count` exchanges, each in its own chain, and then verifies the issued tokens."""
        callers = list(itertools.islice(self._caller_cycle, count))
        start_requests = [
            self.app_client.build_request({"grant_type": "client_credentials", "resource": url}) for _, url in callers
        ]
        start_responses = (await send_requests(self.first_port or self.port, start_requests)).json_bodies
        requests = [
            caller.build_exchange_request(response["access_token"], self.target)
            for (caller, _), response in zip(callers, start_responses, strict=True)
        ]
        result = await send_requests(self.port, requests, connections=connections)
        async with httpx.AsyncClient() as http:
            key = jwt.PyJWK((await http.get(f"http://127.0.0.1:{self.port}/jwks")).json()["keys"][0])
        for (caller, _), response in zip(callers, result.json_bodies, strict=True):
            claims = jwt.decode(response["access_token"], key, issuer=caller.issuer, options={"verify_aud": False})
            assert (claims["act"]["sub"], claims["cnf"]) == (caller.id, {"jkt": caller.key.public.thumbprint})
        return result


def create_hopseal_target(
    deployment: Deployment, callers: Sequence[tuple[Client, str]] = (), first_port: int = 0
) -> ExchangeTarget:
    cores.pin_process(deployment.pid, cores.SERVER)
    callers = callers or [(deployment.create_client("travel"), deployment.local_broker.url("travel"))]
    return ExchangeTarget(deployment.port, deployment.create_client("app"), callers, "booking", first_port)


@contextlib.asynccontextmanager
async def run_peer(command: str) -> AsyncIterator[ExchangeTarget]:
    """Starts the peer server. docs/performance.md lists the endpoints that `command` must serve."""
    port = find_free_port()
    issuer, environment = f"http://127.0.0.1:{port}", {**os.environ, "NODE_ENV": "production"}
    process = await asyncio.create_subprocess_exec(*shlex.split(command), str(port), env=environment)
    async with wait_until_listening(process, f"{issuer}/jwks"):
        cores.pin_process(process.pid, cores.SERVER)
        app_client, caller = await _register_client(issuer), await _register_client(issuer)
        yield ExchangeTarget(port, app_client, [(caller, f"urn:agent:{caller.id}")], "urn:agent:booking")


async def _register_client(issuer: str) -> Client:
    key = PrivateKey.generate()
    metadata = {
        "grant_types": ["client_credentials", constants.TOKEN_EXCHANGE],
        "scope": "trip book",
        "jwks": {"keys": [key.to_public_jwk()]},
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_signing_alg": "ES256",
        "dpop_bound_access_tokens": True,
    }
    async with httpx.AsyncClient(headers={"Authorization": "Bearer bench-registration-token"}) as http:
        return Client(
            (await http.post(f"{issuer}/reg", json=metadata)).raise_for_status().json()["client_id"], key, issuer
        )
