"""Executors, clients and wait helpers for the SDK's tests."""

import asyncio
import contextlib
import uuid

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, GetTaskRequest, Message, Part, Role, SendMessageRequest
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import UnsupportedOperationError
from sqlmodel import select
from starlette.applications import Starlette

import hopseal
from hopseal.http.responses import get_tls_context
from hopseal_broker.store.models import Approval
from hopseal_trip.cards import card as example_card
from hopseal_trip.payments import PRICE
from tests.support.polling import wait_until
from tests.support.sample_config import BOOK, CHARGE

BINDINGS = ["JSONRPC", "HTTP+JSON"]

# app and mallory may call any agent, so that a test starts only the agents that it exercises.
EDGES = {"travel": [BOOK, CHARGE], "booking": [BOOK, CHARGE], "payments": [CHARGE]}
full_mesh_config = pytest.mark.broker(
    agents={"app": {"may_call": EDGES}, "mallory": {"may_call": EDGES, "starts_from": {"corp": "mallory-client"}}}
)


class ScriptedExecutor(AgentExecutor):
    """Runs `body(context, updater)`. Like many executors, it does not support cancellation."""

    def __init__(self, body):
        self.body = body
        self.runs = 0

    async def execute(self, context, event_queue):
        self.runs += 1
        await self.body(context, TaskUpdater(event_queue, context.task_id, context.context_id))

    async def cancel(self, context, event_queue):
        raise UnsupportedOperationError


def build_card(*, streaming=True, interface=None):
    agent_card = AgentCard()
    agent_card.CopyFrom(example_card("Test", "test", "An agent under test."))
    agent_card.capabilities.streaming = streaming
    if interface:
        agent_card.supported_interfaces.add(url=interface[0], protocol_binding=interface[1], protocol_version="1.0")
    return agent_card


def build_agent_message(task, text):
    return task.new_agent_message([Part(text=text)])


def build_send_request(text="Go", **fields):
    message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)], **fields)
    return SendMessageRequest(message=message)


class ReplaceableApp:
    """Wraps the app at one agent's URL. `replace` aborts its open requests, as a process crash would."""

    def __init__(self, app):
        self.app = app
        self._request_tasks = set()

    def replace(self, app):
        self.app = app
        for task in self._request_tasks:
            task.cancel()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self._request_tasks.add(asyncio.current_task())
        try:
            await self.app(scope, receive, send)
        finally:
            self._request_tasks.discard(asyncio.current_task())


class A2AHarness:
    def __init__(self, broker, provider):
        self.broker = broker
        self.provider = provider
        self.url = broker.url
        self.charges = []

    async def serve_agent(self, name, body, *, agent_card=None, **options):
        scripted_executor = ScriptedExecutor(body)
        scripted_executor.slot = ReplaceableApp(
            hopseal.a2a.serve(self.broker.agent(name), agent_card or build_card(), scripted_executor, **options)
        )
        await self.broker.host(name, scripted_executor.slot)
        return scripted_executor

    async def serve_unguarded_agent(self, name, body, *, agent_card=None, **options):
        """Serves a stock a2a-sdk handler behind the middleware, which only authenticates the caller."""
        scripted_executor = ScriptedExecutor(body)
        agent_card = agent_card or build_card()
        agent_card.supported_interfaces.add(url=self.url(name), protocol_binding="JSONRPC", protocol_version="1.0")
        handler = DefaultRequestHandler(scripted_executor, InMemoryTaskStore(), agent_card, **options)
        app = Starlette(routes=create_agent_card_routes(agent_card) + create_jsonrpc_routes(handler, "/"))
        await self.broker.host(
            name, hopseal.Middleware(app, self.broker.agent(name), public=[AGENT_CARD_WELL_KNOWN_PATH])
        )
        return scripted_executor

    async def pay(self, context, task):
        """An executor body that appends every receipt to `charges`, so that a duplicate charge is visible."""
        self.charges.append(await hopseal.caller().approve(PRICE))
        await task.complete(build_agent_message(task, "Paid"))

    def relay(self, name):
        """Returns an executor body that delegates its input to the agent `name`."""

        async def delegate_input(context, task):
            await task.start_work()
            result = await hopseal.caller().delegate(self.url(name), context.get_user_input())
            await task.complete(build_agent_message(task, result.text))

        return delegate_input

    async def serve_chain(self, payments=None):
        return [
            await self.serve_agent("travel", self.relay("booking")),
            await self.serve_agent("booking", self.relay("payments")),
            await self.serve_agent("payments", payments or self.pay),
        ]

    async def start_chain(self, callee, *, user="alice", app="app", **options):
        token = self.provider.issue_token(user, aud=f"{app}-client")
        return await hopseal.Chain.from_provider(self.broker.agent(app), self.url(callee), token, **options)

    async def send(self, callee, text="Go", **options):
        return await (await self.start_chain(callee, **options)).send(self.url(callee), text)

    @contextlib.asynccontextmanager
    async def open_stock_client(self, callee, binding="JSONRPC", *, streaming=False, **options):
        auth = (await self.start_chain(callee, **options)).auth(self.url(callee))
        async with httpx.AsyncClient(verify=get_tls_context(), auth=auth, timeout=30) as http:
            config = ClientConfig(httpx_client=http, streaming=streaming, supported_protocol_bindings=[binding])
            yield await create_client(self.url(callee), config)

    async def list_approvals(self, column=Approval.state):
        """Returns the sorted values of `column` for every approval at the broker."""
        return await self.broker.broker.store.read(lambda connection: sorted(connection.scalars(select(column))))

    async def list_approval_ids(self):
        return await self.list_approvals(Approval.id)


async def wait_for_notices(task, count=1):
    async with contextlib.aclosing(task.follow()) as updates:
        async for notices in updates:
            if len(notices) == count:
                return notices
    raise AssertionError(f"The task ended without {count} notices: {task.text}")


async def send_and_get_task(client, *args, **fields):
    """Sends a blocking message and returns its task."""
    (event,) = [event async for event in client.send_message(build_send_request(*args, **fields))]
    return event.task


async def send_and_get_last_event(client, message):
    return [event async for event in client.send_message(message)][-1]


async def wait_for_task_state(client, task_id, state):
    async def has_state():
        return (await client.get_task(GetTaskRequest(id=task_id))).status.state == state

    await wait_until(has_state)
    return await client.get_task(GetTaskRequest(id=task_id))


async def ensure_task(context, task):
    """Enqueues the initial Task event, which a stock a2a-sdk server requires before any update."""
    if not context.current_task:
        await task.event_queue.enqueue_event(new_task_from_user_message(context.message))


async def complete_task(context, task):
    await ensure_task(context, task)
    await task.complete(build_agent_message(task, "Done"))


async def request_input(context, task):
    await ensure_task(context, task)
    await task.requires_input(build_agent_message(task, "Where to?"))
