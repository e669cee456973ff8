"""Detecting a buffering proxy from where a callee's event stream stalls."""

import asyncio
import json

from starlette.responses import StreamingResponse

from tests.sdk.a2a.support import (
    create_stub_proxy,
)
from tests.support.a2a_harness import build_agent_message, full_mesh_config

pytestmark = full_mesh_config


async def test_a_stream_that_stalls_inside_a_later_event_is_replaced_by_polling(a2a_harness):
    is_subscribed = asyncio.Event()

    async def complete_after_subscription(context, updater):
        await updater.start_work()
        await is_subscribed.wait()
        await updater.complete(build_agent_message(updater, "Done"))

    async def generate_truncated_events():
        snapshot = {"task": {"id": delegation.task_id, "status": {"state": "TASK_STATE_WORKING"}}}
        yield f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': snapshot})}\r\n\r\n: ping\r\n\r"
        yield '\ndata: {"jsonrpc"'
        is_subscribed.set()
        await asyncio.Event().wait()

    replaceable_app = (await a2a_harness.serve_agent("travel", complete_after_subscription)).slot
    response = StreamingResponse(generate_truncated_events(), media_type="text/event-stream")
    replaceable_app.app = create_stub_proxy(
        replaceable_app.app, response, should_stub=lambda scope: (b"accept", b"text/event-stream") in scope["headers"]
    )
    delegation = await a2a_harness.send("travel")
    assert (await asyncio.wait_for(delegation.result(), 20)).text == "Done"  # Well before the stream's idle timeout.
