"""Every kind of part, from each SDK, over each protocol version and binding. All cases share their servers."""

import asyncio
import copy
import itertools
import json
from typing import NamedTuple

import pytest
import pytest_asyncio
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, Artifact, Message, Part, TaskArtifactUpdateEvent
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.routing import Mount

import hopseal
from hopseal.a2a.protocol import artifact_signatures
from hopseal.a2a.server import prefer_wait
from hopseal_broker.testing import LocalBroker
from tests.interop.javascript_callee import build_card_document, run_javascript_callees
from tests.support.a2a_harness import ScriptedExecutor, ensure_task
from tests.support.processes import find_free_port

pytestmark = pytest.mark.asyncio(loop_scope="module")

NON_ASCII = 'Hôtel 東京 עברית 👩‍👩‍👧 \u2028\x85\r\n\n\tdata: \0"\\'
NESTED = {"list": [1, [], {}, None, "", {"a": [True]}], "empty": {}, "null": None, "é": NON_ASCII, "": 0}
PARTS = {
    "text": {"text": "Hello"},
    "empty text": {"text": ""},
    "non-ASCII text": {"text": NON_ASCII},
    "named text": {"text": "# Title", "filename": "résumé.md", "mediaType": "text/markdown"},
    "text with metadata": {"text": "Annotated", "metadata": NESTED},
    "text with empty metadata": {"text": "Bare", "metadata": {}},
    "bytes": {"raw": "AP/+gPv/"},
    "bytes that are base64 text": {"raw": "U0dWc2JHOD0="},
    "empty bytes": {"raw": ""},
    "named bytes": {"raw": "JVBERg==", "filename": "票.pdf", "mediaType": "application/pdf", "metadata": {"a": 1}},
    "URL": {"url": "https://files.test/a%20b?c=é#d"},
    "named URL": {"url": "https://files.test/a", "filename": "a.png", "mediaType": "image/png", "metadata": {"a": 1}},
    "object": {"data": NESTED},
    "empty object": {"data": {}},
    "object with a value member": {"data": {"value": 1}},
    "named object": {"data": {"a": 1}, "filename": "a.json", "mediaType": "application/json", "metadata": {"a": 1}},
    "numbers": {"data": {"values": [412.5, 0.1 + 0.2, -1, 2**53 - 1, 1e21, 5e-324, 1.7976931348623157e308]}},
    "array": {"data": [1, "two", None, {"three": []}]},
    "array with metadata": {"data": [1], "metadata": {"a": 1}},
    "empty array": {"data": []},
    "string": {"data": "text"},
    "empty string": {"data": ""},
    "zero": {"data": 0},
    "false": {"data": False},
    "null": {"data": None},
}
TEXT_CHUNKS = ["Your to", "tal is 4", "12.", "", "50 EUR"]
ARTIFACTS = [
    {"artifactId": "total", "parts": [{"text": text} for text in TEXT_CHUNKS]},
    {"artifactId": "named", "name": "Reçu", "description": NON_ASCII, "parts": [{"text": "Paid"}], "metadata": NESTED},
    {"artifactId": "extended", "parts": [{"data": {}}], "metadata": {}, "extensions": ["urn:example:extension"]},
    *({"artifactId": name, "parts": [part]} for name, part in PARTS.items()),
]
CHUNKS = [
    {"artifact": artifact | {"parts": [part]}, "append": index > 0}
    for artifact in ARTIFACTS
    for index, part in enumerate(artifact["parts"])
]


class Callee(NamedTuple):
    server: str
    version: str
    binding: str
    streaming: bool

    @property
    def id(self):
        binding = "rpc" if self.binding == "JSONRPC" else "rest"
        return f"{self.server}-v{self.version.replace('.', '')}-{binding}-{'stream' if self.streaming else 'poll'}"

    @property
    def has_original_rest_schema(self):
        """The first 0.3 schema, which the JavaScript SDK implements, has no part metadata and no file name."""
        return (self.server, self.version, self.binding) == ("javascript", "0.3", "HTTP+JSON")

    def build_card(self, url):
        return build_card_document(url, version=self.version, binding=self.binding, streaming=self.streaming)


SERVERS = ["serve", "middleware", "python", "javascript"]
CALLEES = list(
    itertools.starmap(Callee, itertools.product(SERVERS, ["1.0", "0.3"], ["JSONRPC", "HTTP+JSON"], [True, False]))
)
parametrize_callee = pytest.mark.parametrize("callee", CALLEES, ids=lambda callee: callee.id)


async def execute_instruction(context, updater):
    """The Python counterpart of `execute` in javascript_callee.mjs."""
    instruction = json.loads(context.message.parts[0].text)
    if "chunks" not in instruction:
        parts = (
            context.message.parts[1:]
            if "echo" in instruction
            else [ParseDict(part, Part()) for part in instruction["reply"]]
        )
        await updater.event_queue.enqueue_event(updater.new_agent_message(parts))
        return
    await ensure_task(context, updater)
    await asyncio.sleep(instruction["delay"])
    for chunk in instruction["chunks"]:
        event = TaskArtifactUpdateEvent(task_id=context.task_id, context_id=context.context_id)
        await updater.event_queue.enqueue_event(ParseDict(chunk, event))
    await updater.complete()


def create_python_app(callee, agent):
    card, executor = ParseDict(callee.build_card(agent.url), AgentCard()), ScriptedExecutor(execute_instruction)
    options = {"enable_v0_3_compat": callee.version == "0.3"}
    if callee.server == "serve":
        return hopseal.a2a.serve(agent, card, executor, **options)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes = [
        *create_agent_card_routes(card, hopseal.a2a.card_modifier(agent) if callee.server == "middleware" else None),
        *create_jsonrpc_routes(handler, "/rpc", **options),
        Mount("/rest", routes=create_rest_routes(handler, **options)),
    ]
    app = Starlette(routes=routes)
    return hopseal.Middleware(app, agent, public=[AGENT_CARD_WELL_KNOWN_PATH]) if callee.server == "middleware" else app


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def send_message(node, tmp_path_factory):
    port, javascript_agents = find_free_port(), []
    agents = {"app": {"acts_alone": True, "may_call": {callee.id: ["test"] for callee in CALLEES}}}
    for callee in CALLEES:
        agents[callee.id] = {"unsigned_card": callee.server in ("python", "javascript")}
        if callee.server == "javascript":
            url = agents[callee.id]["url"] = f"http://127.0.0.1:{port}/{callee.id}"
            javascript_agents.append({"path": f"/{callee.id}", "card": callee.build_card(url)})
    async with (
        LocalBroker(tmp_path_factory.mktemp("matrix"), agents=agents, scopes={"test": "Test"}) as broker,
        run_javascript_callees(node, port, javascript_agents),
    ):
        for callee in CALLEES:
            if callee.server != "javascript":
                await broker.host(callee.id, create_python_app(callee, broker.agent(callee.id)))

        async def send(callee, instruction, parts=()):
            message = ParseDict({"parts": [{"text": json.dumps(instruction)}, *parts]}, Message())
            chain = await hopseal.Chain.alone(broker.agent("app"), broker.url(callee.id))
            return await (await chain.send(broker.url(callee.id), message)).result()

        yield send


def build_expected(document, message_type, callee):
    """A part or an artifact in ProtoJSON, less what the callee's protocol version cannot carry."""
    document = copy.deepcopy(document)
    for part in document.get("parts", [document]):
        if callee.has_original_rest_schema:
            part.pop("metadata", None)
            part.pop("filename", None)
            if not isinstance(part.get("data", {}), dict):  # The flag that undoes this wrapping is metadata.
                part["data"] = {"value": part["data"]}
        if callee.version == "0.3" and ("text" in part or "data" in part):
            part.pop("filename", None)
            part.pop("mediaType", None)
    return convert_to_json(ParseDict(document, message_type()), callee)


def convert_to_json(message, callee):
    document = MessageToDict(message)
    for item in (document, *document.get("parts", ())):
        if callee.version == "0.3" and item.get("metadata") == {}:  # That version does not distinguish it from none.
            del item["metadata"]
    return document


def assert_parts_equal(received, expected, callee):
    actual = {name: convert_to_json(part, callee) for name, part in zip(expected, received, strict=True)}
    assert actual == {name: build_expected(part, Part, callee) for name, part in expected.items()}


@parametrize_callee
async def test_a_reply_arrives_intact(send_message, callee):
    result = await send_message(callee, {"reply": list(PARTS.values())})
    assert_parts_equal(result.reply.parts, PARTS, callee)


@parametrize_callee
async def test_a_request_arrives_intact(send_message, callee):
    # The JavaScript SDK parses a request's `data: null` as a part with no content.
    parts = {name: part for name, part in PARTS.items() if (name, callee.server) != ("null", "javascript")}
    if callee.has_original_rest_schema:  # Nothing tells a caller that this callee expects another encoding of bytes.
        parts = {name: part for name, part in parts.items() if "raw" not in part}
    result = await send_message(callee, {"echo": True}, parts.values())
    assert_parts_equal(result.reply.parts, parts, callee)


@parametrize_callee
@pytest.mark.parametrize("delay", [0, prefer_wait.MAX_WAIT_SECONDS + 0.05], ids=["quick", "slow"])
async def test_artifacts_arrive_intact_and_verify(send_message, callee, delay):
    result = await send_message(callee, {"chunks": CHUNKS, "delay": delay})
    actual = [convert_to_json(item, callee) for item in result.task.artifacts]
    assert actual == [build_expected(artifact, Artifact, callee) for artifact in ARTIFACTS]
    assert result.text.startswith("Your total is 412.50 EUR\nPaid\nHello\n")
    assert bool(artifact_signatures.get_artifact_signature(result.task)) == (callee.server == "serve")
