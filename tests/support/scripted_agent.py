"""Agents for `uvicorn --factory`, with Hopseal's default settings. Each appends its side effects to EFFECTS_FILE."""

import os
import signal
from pathlib import Path

from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from starlette.responses import PlainTextResponse

import hopseal
from hopseal_trip.cards import card
from hopseal_trip.payments import PRICE


def record_effect(effect):
    with Path(os.environ["EFFECTS_FILE"]).open("a") as effects:
        effects.write(f"{effect}\n")


class CommandExecutor(AgentExecutor):
    """Relays to CALLEE_URL if that is set. Otherwise the message's text is a command."""

    async def execute(self, context, event_queue):
        task, command = TaskUpdater(event_queue, context.task_id, context.context_id), context.get_user_input()
        await task.start_work()
        if callee_url := os.environ.get("CALLEE_URL"):
            result = (await hopseal.caller().delegate(callee_url, command)).text
        elif command == "ask":
            return await task.requires_input()
        elif command.startswith("pay"):
            result = (await hopseal.caller().approve(PRICE)).id
            record_effect(result)
            if command == "pay and crash" or (command == "pay and crash once" and not hopseal.caller().is_resumed):
                os.kill(os.getpid(), signal.SIGKILL)
        else:
            result = command
            record_effect(result)
        await task.add_artifact([Part(text=result)])
        return await task.complete()

    async def cancel(self, context, event_queue):
        """There is nothing to undo."""


def add_process_id_header(app):
    async def call_app(scope, receive, send):
        async def send_with_header(message):
            if "status" in message:
                message = {**message, "headers": [*message["headers"], (b"process-id", b"%d" % os.getpid())]}
            await send(message)

        await app(scope, receive, send_with_header)

    return call_app


def create_agent_app(**options):
    if database_url := os.environ.get("TASK_DATABASE_URL"):
        from a2a.server.tasks import DatabaseTaskStore
        from sqlalchemy.ext.asyncio import create_async_engine

        options["task_store"] = DatabaseTaskStore(create_async_engine(database_url))
    agent_card = card("Test", "test", "An agent under test.")
    return add_process_id_header(hopseal.a2a.serve(hopseal.Agent.from_env(), agent_card, CommandExecutor(), **options))


def create_resumable_agent_app():
    return create_agent_app(resume=True)


def create_service_app():
    async def respond(scope, receive, send):
        if scope["type"] == "http":
            await PlainTextResponse(hopseal.caller().principal)(scope, receive, send)

    return add_process_id_header(hopseal.Middleware(respond, hopseal.Agent.from_env()))
