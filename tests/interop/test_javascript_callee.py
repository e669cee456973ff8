"""Follow-up messages, extensions and card signatures, against @a2a-js/sdk."""

import contextlib
import json
from pathlib import Path

import pytest
from a2a.types import Message, Part, TaskState

import hopseal
from hopseal.a2a.client import follow_up
from hopseal_broker.testing import LocalBroker
from tests.interop.javascript_callee import build_card_document, run_javascript_callees
from tests.interop.openid_client import run_process
from tests.support.a2a_harness import A2AHarness, build_card, complete_task
from tests.support.processes import find_free_port

EXTENSION = "https://extensions.test/mandates/v1"
QUESTION = json.dumps({"question": "Where to?"})
FOLLOW_UP = {"delay": 0.3, "chunks": [{"artifact": {"artifactId": "trip", "parts": [{"text": "Booked"}]}}]}
parametrize_streaming = pytest.mark.parametrize("streaming", [True, False], ids=["streaming", "polling"])


@pytest.fixture
async def start_callee(node, tmp_path):
    """Returns a chain to a new JavaScript agent, and that agent's URL."""

    async def start(*, is_signed=False, members=None, **options):
        port = find_free_port()
        url = f"http://127.0.0.1:{port}/callee"
        agents = {
            "app": {"acts_alone": True, "may_call": {"callee": ["test"]}},
            "callee": {"url": url, "unsigned_card": not is_signed},
        }
        broker = await stack.enter_async_context(LocalBroker(tmp_path, agents=agents, scopes={"test": "Test"}))
        callee = {"path": "/callee", "card": build_card_document(url, **options) | (members or {})}
        if is_signed:
            key_file = tmp_path / "callee.pem"
            key_file.write_bytes(broker.keys["callee"].to_pem())
            callee["keyFile"] = str(key_file)
        await stack.enter_async_context(run_javascript_callees(node, port, [callee]))
        return await hopseal.Chain.alone(broker.agent("app"), url), url

    async with contextlib.AsyncExitStack() as stack:
        yield start


@parametrize_streaming
@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_an_answered_question_is_not_returned_again(start_callee, streaming, version):
    chain, url = await start_callee(streaming=streaming, version=version)
    assert (await (await chain.send(url, QUESTION)).result()).needs_input
    await chain.tasks[0].send(json.dumps(FOLLOW_UP))  # Each access creates a Delegation, as a web app's requests do.
    result = await chain.tasks[0].result()
    assert (result.task.status.state, result.text) == (TaskState.TASK_STATE_COMPLETED, "Booked")


@pytest.mark.parametrize(("streaming", "is_identical"), [(True, False), (False, False), (True, True)])
async def test_a_repeated_question_is_returned_without_a_timeout(start_callee, monkeypatch, streaming, is_identical):
    monkeypatch.setattr(follow_up, "STALE_STATUS_TIMEOUT_SECONDS", 3600)
    chain, url = await start_callee(streaming=streaming)
    instruction = {"question": "Where to?", "identical": is_identical}
    task = await (await chain.send(url, json.dumps(instruction))).result()
    first_status = task.task.status
    await task.send(json.dumps(instruction | {"delay": 1}))
    await task.result()
    assert (task.needs_input, task.text) == (True, "Where to?")
    assert (task.task.status == first_status) == is_identical


@parametrize_streaming
async def test_an_ignored_follow_up_returns_the_question_after_the_timeout(start_callee, monkeypatch, streaming):
    monkeypatch.setattr(follow_up, "STALE_STATUS_TIMEOUT_SECONDS", 0.3)
    chain, url = await start_callee(streaming=streaming)
    task = await (await chain.send(url, QUESTION)).result()
    await task.send(json.dumps({"ignore": True}))
    await task.result()
    assert (task.needs_input, task.text) == (True, "Where to?")


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_required_extension_is_requested_if_the_message_names_it(start_callee, version):
    chain, url = await start_callee(version=version, extensions=[{"uri": EXTENSION, "required": True}])
    with pytest.raises(hopseal.DelegationFailed, match="required extensions"):
        await chain.send(url, QUESTION)
    await (await chain.send(url, Message(parts=[Part(text=QUESTION)], extensions=[EXTENSION]))).result()
    await chain.tasks[0].send(json.dumps(FOLLOW_UP))
    assert (await chain.tasks[0].result()).text == "Booked"


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_a_card_signed_in_javascript_verifies_without_its_unsigned_schemes(start_callee, version):
    schemes = {"token": {"httpAuthSecurityScheme": {"scheme": "DPoP"}}}
    chain, url = await start_callee(is_signed=True, version=version, members={"securitySchemes": schemes})
    result = await chain.send(url, json.dumps({"reply": [{"text": "Hello"}]}))
    assert (result.text, result.card.name, dict(result.card.security_schemes)) == ("Hello", "Callee", {})


@pytest.mark.parametrize("content", ["aGVsbG8gd29ybGQ=", "/w=="], ids=["text", "binary"])
async def test_a_single_file_over_legacy_rest_is_not_decoded_twice(start_callee, content):
    chain, url = await start_callee(version="0.3", binding="HTTP+JSON")
    parts = [{"raw": content}, {"data": {"fileWithBytes": content}}]
    file, data = (await chain.send(url, json.dumps({"reply": parts}))).reply.parts
    assert file.raw == {"aGVsbG8gd29ybGQ=": b"hello world", "/w==": b"\xff"}[content]
    assert data.data.struct_value["fileWithBytes"] == content


@pytest.mark.parametrize("options", [{}, {"scopes": ["trips:book"]}, {"enable_v0_3_compat": True}], ids=str)
async def test_the_javascript_sdk_verifies_the_card_of_serve(node, broker, provider, options):
    agent_card = build_card()
    agent_card.description = ""
    await A2AHarness(broker, provider).serve_agent("travel", complete_task, agent_card=agent_card, **options)
    arguments = (broker.url("travel"), json.dumps(broker.keys["travel"].public.jwk))
    async with run_process(node, Path(__file__).with_name("verify_card.mjs"), *arguments) as process:
        outcomes = json.loads(await process.stdout.readline())
    assert outcomes == {
        "document": "verified",
        "parsed": "verified",
        "client": "verified",
        "modified": "No valid signatures found on agent card.",
    }
