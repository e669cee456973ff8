"""Bearer hops to a tool, the only hops that are not bound to a DPoP key."""

import httpx
import pytest

import hopseal
from examples import mcp_tool
from tests.sdk.server.test_middleware import create_service_app
from tests.support.oauth_client import assert_oauth_error, assert_success
from tests.support.sample_config import BOOK
from tests.support.signing import decode_claims

pytestmark = pytest.mark.broker(agents={"tool": {"accepts": "bearer"}, "travel": {"may_call": {"tool": [BOOK]}}})


async def test_bearer_hop_retains_its_chain_and_cannot_be_exchanged(oauth, broker):
    first_hop = assert_success(await oauth.start())["access_token"]
    response = assert_success(await oauth.exchange("travel", first_hop, "tool"))
    hop, claims = response["access_token"], decode_claims(response["access_token"])
    assert (response["token_type"], claims.keys()) == ("Bearer", decode_claims(first_hop).keys() - {"cnf"})
    assert (claims["sub"], claims["txn"], claims["aud"]) == (
        "corp|alice",
        decode_claims(first_hop)["txn"],
        broker.url("tool"),
    )
    assert claims["exp"] <= decode_claims(first_hop)["exp"]
    for attempt in (
        oauth.exchange("tool", hop, "payments"),
        oauth.take_lease("tool", hop),
        oauth.request_approval(hop, agent="tool"),
    ):
        assert_oauth_error(await attempt, "invalid_request", "is a Bearer hop")
    assert (await oauth.introspect("tool", hop))["token_type"] == "Bearer"


async def test_sdk_sends_a_bearer_hop_and_its_middleware_rejects_one(a2a_harness, broker):
    async def execute(context, task):
        async with httpx.AsyncClient(auth=hopseal.caller().auth(a2a_harness.url("tool"))) as http:
            responses.append(await http.get(f"{a2a_harness.url('tool')}/who"))
        await task.complete()

    responses = []
    await broker.host("tool", hopseal.Middleware(create_service_app(), broker.agent("tool")))
    await a2a_harness.serve_agent("travel", execute)
    await (await a2a_harness.send("travel")).result()
    assert (responses[0].request.headers["Authorization"][:7], responses[0].status_code) == ("Bearer ", 401)


async def test_an_mcp_tool_sees_the_originating_user(a2a_harness, broker):
    await broker.host("tool", mcp_tool.create_tool(broker.issuer, a2a_harness.url("tool")))
    await broker.host("travel", mcp_tool.create_app(broker.agent("travel"), a2a_harness.url("tool")))
    assert (await (await a2a_harness.send("travel")).result()).text == "corp|alice, by way of travel"
    async with httpx.AsyncClient() as http:
        other_audience_token = await (await a2a_harness.start_chain("travel")).auth(a2a_harness.url("travel")).token()
        assert (
            await http.post(
                f"{a2a_harness.url('tool')}/mcp", headers={"Authorization": f"Bearer {other_audience_token}"}
            )
        ).status_code == 401
