"""Runs one A2A agent, on the stock a2a-sdk or under `serve`: `python -m bench.agent URL [CALLEE_URL]`.

It uses `serve` if HOPSEAL_ISSUER is set. Otherwise it stores tasks at TASK_DATABASE_URL, or in memory. Both variants
complete a task with one artifact.
"""

import asyncio
import os
import sys
import uuid
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import httpx
import uvicorn
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import get_text_parts
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Message, Part, Role, SendMessageRequest, Task, TaskState, TaskStatus
from starlette.applications import Starlette
lazy from sqlalchemy.ext.asyncio import create_async_engine

import hopseal
from hopseal_trip.cards import card

Call = Callable[[str], Awaitable[str]]


class Echo(AgentExecutor):
    def __init__(self, callee: Call | None) -> None:
        self._callee = callee

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task_id, context_id, text = context.task_id or "", context.context_id or "", context.get_user_input()
        submitted = TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
        await event_queue.enqueue_event(
            Task(id=task_id, context_id=context_id, status=submitted, history=[context.message])
        )
        task = TaskUpdater(event_queue, task_id, context_id)
        await task.add_artifact([Part(text=await self._callee(text) if self._callee else text)])
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo."""


def build_card(url: str) -> AgentCard:
    agent_card = card("Echo", "echo", "Returns the message.")
    agent_card.supported_interfaces.add(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    return agent_card


def create_stock_call(url: str) -> Call:
    """The fastest stock configuration: one reused client, no card fetch and one blocking request."""
    client = ClientFactory(ClientConfig(httpx_client=httpx.AsyncClient(), streaming=False)).create(build_card(url))

    async def call(text: str) -> str:
        message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)])
        (response,) = [event async for event in client.send_message(SendMessageRequest(message=message))]
        return get_text_parts(response.task.artifacts[0].parts)[0]

    return call


async def create_tables(store: DatabaseTaskStore) -> None:
    await store.initialize()
    await store.engine.dispose()  # The server runs on another event loop.


def main(url: str, callee: str | None = None) -> None:
    async def delegate(text: str) -> str:
        return (await hopseal.caller().delegate(callee or "", text)).text

    if "HOPSEAL_ISSUER" in os.environ:
        app = hopseal.a2a.serve(hopseal.Agent.from_env(), build_card(url), Echo(delegate if callee else None))
    else:
        database_url = os.environ.get("TASK_DATABASE_URL")
        store = DatabaseTaskStore(create_async_engine(database_url)) if database_url else InMemoryTaskStore()
        if isinstance(store, DatabaseTaskStore):
            asyncio.run(create_tables(store))
        handler = DefaultRequestHandler(Echo(create_stock_call(callee) if callee else None), store, build_card(url))
        app = Starlette(routes=[*create_agent_card_routes(build_card(url)), *create_jsonrpc_routes(handler, "/")])
    uvicorn.run(app, port=urlsplit(url).port or 0, log_level="warning", timeout_keep_alive=75)


if __name__ == "__main__":
    main(*sys.argv[1:])
