"""examples/javascript/trip.js, as a process, against the Python agents."""

import asyncio
import contextlib

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from examples.javascript import run
from hopseal.wire.constants import CONSENT_EXTENSION
from hopseal_trip import payments
from tests.interop.openid_client import run_process
from tests.support.oauth_client import OAuthClient, assert_oauth_error
from tests.support.processes import find_free_port
from tests.support.signing import decode_claims, encode

CHAIN_ENDED_LINE = "The chain has ended."


class CountingProcessor(payments.Processor):
    """Records every call, so that the idempotency key cannot hide a second charge."""

    def __init__(self):
        super().__init__()
        self.calls = []

    async def charge(self, charge, *, idempotency_key):
        self.calls.append(charge)


@pytest.fixture
async def broker(tmp_path, node):
    # With hops this short, the client renews its own before each request.
    async with run.create_broker(tmp_path, callback_port=find_free_port(), hop_seconds=30) as broker:
        yield broker


async def read_link(client, label):
    line = (await client.stdout.readline()).decode()
    assert line.startswith(f"{label}: "), (line, await wait_for_exit(client))
    return line.split()[-1]


async def wait_for_exit(client):
    stdout, stderr = await client.communicate()
    return client.returncode, stdout.decode().splitlines(), stderr.decode()


@contextlib.asynccontextmanager
async def run_authorized_client(node, broker, user):
    environment = run.build_client_environment(broker)
    async with run_process(node, run.CLIENT, env=environment, stderr=asyncio.subprocess.PIPE) as client:
        callback = await user.allow(await read_link(client, "Allow the trip"))
        (await user.http.get(callback)).raise_for_status()
        yield client


async def test_the_trip_is_booked_and_paid_for_once(node, broker):
    processor, alice = CountingProcessor(), await broker.person("alice")
    await run.host_agents(broker, processor)
    async with run_authorized_client(node, broker, alice) as client:
        url = await read_link(client, "payments is waiting for your approval")
        assert (await alice.inbox(), processor.calls) == ([url], [])
        await alice.approve(url)
        status, lines, stderr = await wait_for_exit(client)
    expected_line = "Your trip is ready. Two nights at Hotel Lisboa are booked. Paid 412.50 EUR to Hotel Lisboa."
    assert (status, lines) == (0, [expected_line, CHAIN_ENDED_LINE]), stderr
    assert processor.calls == [payments.Charge("local|alice", "412.50", "EUR", payments.HOTEL)]


async def test_a_notice_with_a_wrong_signature_chain_or_type_is_dropped(node, broker):
    alice, hops = await broker.person("alice"), []

    def sign_notice(chain_id, typ="notice+jwt"):
        claims = {"txn": chain_id, "asker": "payments", "url": broker.config.url("/approvals/1")}
        return broker.broker.keys.sign(typ, claims)

    async def get_card(_):
        interface = {"url": broker.url("travel"), "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return JSONResponse({"name": "Travel", "supportedInterfaces": [interface], "capabilities": {}})

    async def handle_rpc(request):
        call = await request.json()
        hops.append(request.headers["Authorization"].removeprefix("DPoP "))
        result = {"id": "task", "status": {"state": "TASK_STATE_FAILED"}}
        if call["method"] == "SendMessage":
            chain_id = decode_claims(hops[0])["txn"]
            header, _, signature = sign_notice(chain_id).split(".")
            altered = f"{header}.{encode(decode_claims(sign_notice(chain_id)) | {'url': 'altered'})}.{signature}"
            notices = [altered, sign_notice("another chain"), sign_notice(chain_id, "receipt+jwt")]
            message = {"messageId": "1", "metadata": {CONSENT_EXTENSION: {"notices": notices}}}
            result = {"task": {"id": "task", "status": {"state": "TASK_STATE_AUTH_REQUIRED", "message": message}}}
        return JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": result})

    routes = [Route("/.well-known/agent-card.json", get_card), Route("/", handle_rpc, methods=["POST"])]
    await broker.host("travel", Starlette(routes=routes))
    async with run_authorized_client(node, broker, alice) as client:
        status, lines, stderr = await wait_for_exit(client)
    assert (status, lines) == (1, ["The trip was not booked: TASK_STATE_FAILED", CHAIN_ENDED_LINE]), stderr
    dropped = [line for line in stderr.splitlines() if line.startswith("Dropped a notice")]
    for line, reason in zip(dropped, ("signature", "another chain", "typ"), strict=True):
        assert reason in line

    assert len(set(hops)) == 2
    async with OAuthClient(broker, None) as oauth:
        assert_oauth_error(await oauth.exchange("travel", hops[-1], "booking"), "invalid_request", "revoked")
