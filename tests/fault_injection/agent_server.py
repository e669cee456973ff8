"""The code that runs in an agent's process: its executor, under `serve(..., resume=True)`."""

import asyncio
import gc
import json
import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from random import Random

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import DatabaseTaskStore, TaskUpdater
from a2a.types import Part
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.responses import JSONResponse

import hopseal
from hopseal.a2a import serve
from hopseal.server import database_state_store
from hopseal.server.state_store import OPEN_TASK_KIND
from hopseal_trip.cards import card
from hopseal_trip.payments import HOTEL
from tests.fault_injection.event_log import EventLog, Phase, Processor

MAX_SLEEP_SECONDS = 0.25
STATUS_PATH = "/worker-status"


@dataclass(frozen=True)
class AgentSettings:
    name: str
    issuer: str
    url: str
    key_pem: bytes
    callee_url: str | None
    directory: Path
    task_database_url: str | None
    heartbeat_timeout: float
    seed: str


class OrderExecutor(AgentExecutor):
    """Delegates an order to `callee_url`, or pays it if there is none. It has no code for resuming."""

    def __init__(self, settings):
        self._settings = settings
        self._event_log = EventLog(settings.directory / "events.jsonl")

    async def execute(self, context, event_queue):
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        caller, order = hopseal.caller(), json.loads(context.get_user_input())
        random = Random(f"{self._settings.seed} {self._settings.name} {order['id']}")

        def record_phase(phase, **fields):
            fields |= {"agent": self._settings.name, "order_id": order["id"], "is_resumed": caller.is_resumed}
            self._event_log.append_event("phase", phase=phase, task_id=context.task_id, **fields)

        async def sleep_in_phase(phase):
            record_phase(phase)
            await asyncio.sleep(random.uniform(0, MAX_SLEEP_SECONDS))

        error_text = None
        try:
            await task.start_work()
            if self._settings.callee_url:
                await sleep_in_phase(Phase.BEFORE_DELEGATION)
                record_phase(Phase.DURING_DELEGATION)
                result_text = (await caller.delegate(self._settings.callee_url, context.get_user_input())).text
                await sleep_in_phase(Phase.AFTER_DELEGATION)
            else:
                await sleep_in_phase(Phase.BEFORE_REQUEST)
                record_phase(Phase.DURING_APPROVAL)
                payment = hopseal.Payment(order["amount"], "EUR", payee=HOTEL, description=order["id"])
                receipt = await caller.approve(payment)
                await sleep_in_phase(Phase.BEFORE_CHARGE)
                Processor(self._event_log).charge_order(order["id"], receipt.amount, idempotency_key=receipt.id)
                await sleep_in_phase(Phase.AFTER_CHARGE)
                result_text = receipt.id
            await task.add_artifact([Part(text=result_text)], name="receipt ID")
            await task.complete()
        except BaseException as error:
            error_text = repr(error)
            raise
        finally:
            record_phase(Phase.EXITED, error=error_text)

    async def cancel(self, context, event_queue):
        """There is nothing to clean up."""


def run_agent(settings, port, mutations):
    gc.freeze()  # A collection would copy every page that is shared with the fork server.
    log_format = "%(created).3f %(process)d %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(filename=settings.directory / f"{settings.name}.log", format=log_format, force=True)
    logging.getLogger("hopseal").setLevel(logging.INFO)
    for apply_mutation in mutations:
        apply_mutation()
    task_store, state_directory = None, settings.directory / "state"
    if settings.task_database_url:
        database_state_store.HEARTBEAT_TIMEOUT_SECONDS = settings.heartbeat_timeout
        task_store = DatabaseTaskStore(create_async_engine(settings.task_database_url))
        state_directory /= str(os.getpid())  # Like another host, each process shares only the database.
    agent = hopseal.Agent(
        issuer=settings.issuer,
        agent_id=settings.name,
        key=hopseal.PrivateKey.from_pem(settings.key_pem),
        url=settings.url,
        state_directory=state_directory,
    )
    agent_card = card(settings.name, "order", "Handles an order.")
    agent_app = serve(agent, agent_card, OrderExecutor(settings), task_store=task_store, resume=True)

    async def route_request(scope, receive, send):
        if scope.get("path") == STATUS_PATH:
            open_tasks = await agent_app._verifier._state_store.list_entries(OPEN_TASK_KIND)
            await JSONResponse({"pid": os.getpid(), "open_tasks": list(open_tasks)})(scope, receive, send)
        else:
            await agent_app(scope, receive, send)

    config = uvicorn.Config(route_request, log_config=None, access_log=False, timeout_graceful_shutdown=0.2)

    async def run_server():
        await uvicorn.Server(config).serve([bind_shared_socket(port)])

    asyncio.run(run_server(), loop_factory=config.get_loop_factory())


def bind_shared_socket(port):
    """The kernel distributes connections among the workers that listen on `port`."""
    server_socket = socket.socket(proto=socket.IPPROTO_TCP)
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    server_socket.bind(("127.0.0.1", port))
    return server_socket
