"""Error responses, error logging and trace context propagation."""

import httpx
import pytest
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import GetTaskRequest
from a2a.utils.errors import InternalError, TaskNotFoundError

from hopseal.wire.dpop import make_proof
from tests.support.a2a_harness import complete_task, full_mesh_config, send_and_get_task

pytestmark = full_mesh_config

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_without_the_guard_an_exceptions_text_reaches_the_caller(a2a_harness):
    async def raise_error(context, updater):
        raise RuntimeError("swordfish")

    await a2a_harness.serve_unguarded_agent("travel", raise_error)
    async with a2a_harness.open_stock_client("travel") as client:
        with pytest.raises(InternalError, match="swordfish"):
            await send_and_get_task(client)


async def test_a_stores_failure_goes_only_to_the_log(a2a_harness, caplog):
    class FailingTaskStore(InMemoryTaskStore):
        async def get(self, *_):
            raise RuntimeError("swordfish")

    await a2a_harness.serve_agent("travel", complete_task, task_store=FailingTaskStore())
    async with a2a_harness.open_stock_client("travel") as client:
        with pytest.raises(InternalError, match="Its log has the cause"):
            await client.get_task(GetTaskRequest(id="any"))
    assert "swordfish" in caplog.text


async def test_rejections_are_logged_with_the_reason_and_the_chain_id(a2a_harness, broker, caplog):
    await a2a_harness.serve_agent("travel", complete_task)
    chain = await a2a_harness.start_chain("travel")
    url = f"{a2a_harness.url('travel')}/tasks/missing"
    auth = chain.auth(a2a_harness.url("travel"))
    token = await auth.token()
    wrong_key_headers = {
        "Authorization": f"DPoP {token}",
        "DPoP": make_proof(broker.keys["mallory"], "GET", url, token=token),
    }
    async with httpx.AsyncClient(
        headers={"A2A-Version": "1.0", "traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    ) as http:
        await http.get(url, headers=wrong_key_headers)
        await http.get(url, auth=auth)
    for reason in ("The token is bound to another key", TaskNotFoundError.message):
        assert any(f"chain {chain.id}, trace {TRACE_ID}" in line and reason in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("traceparent", "is_propagated"), [(f"00-{TRACE_ID}-00f067aa0ba902b7-01", True), (f"00-{TRACE_ID}-<b>", False)]
)
async def test_the_trace_context_propagates_to_the_last_agent(a2a_harness, traceparent, is_propagated):
    async def record_headers(context, updater):
        received_headers.update(context.call_context.state["headers"])
        await updater.complete()

    received_headers = {}
    await a2a_harness.serve_chain(record_headers)
    body = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Go"}]}}
    async with httpx.AsyncClient(
        auth=(await a2a_harness.start_chain("travel")).auth(a2a_harness.url("travel")), timeout=30
    ) as http:
        headers = {"A2A-Version": "1.0", "traceparent": traceparent, "tracestate": "vendor=1"}
        await http.post(f"{a2a_harness.url('travel')}/message:send", json=body, headers=headers)
    assert received_headers["traceparent"] != traceparent
    assert (TRACE_ID in received_headers["traceparent"]) == is_propagated
    assert ("tracestate" in received_headers) == is_propagated
