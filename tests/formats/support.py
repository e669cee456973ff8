"""Runs the current code on a copy of a frozen deployment."""

import asyncio
import contextlib
import json
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import DatabaseTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentSkill, Message, Part, Role
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import hopseal
from hopseal_broker import config
from hopseal_broker.broker import Broker
from hopseal_broker.server.app import App
from hopseal_broker.testing.loopback import bind_socket, serve_app

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
PAYMENT = hopseal.Payment("412.50", "EUR", hopseal.Payee("PT50000201231234567890154", "Hotel Lisboa"))


def serve_at(url, app):
    return serve_app(app, bind_socket(urlsplit(url).port))


class Deployment:
    """The config, secret and keys in `directory`. The `oauth` client uses it in place of a LocalBroker."""

    def __init__(self, directory):
        self.directory = directory
        self.config_file = directory / "hopseal.toml"
        self.config = config.load(self.config_file)
        self.issuer = self.config.issuer
        self.keys = {path.stem: hopseal.PrivateKey.from_pem(path.read_bytes()) for path in directory.glob("keys/*.pem")}

    def url(self, agent_id):
        return self.config.agents[agent_id].url

    def create_agent(self, agent_id):
        return hopseal.Agent(issuer=self.issuer, agent_id=agent_id, key=self.keys[agent_id], url=self.url(agent_id))

    @contextlib.asynccontextmanager
    async def serve_broker(self):
        """The only use of the broker's internals, because a `hopseal serve` process would see the real clock."""
        broker = await asyncio.to_thread(Broker, self.config)
        async with serve_at(self.issuer, App(broker)):
            try:
                yield
            finally:
                broker.store.watchers.drain()

    @contextlib.asynccontextmanager
    async def serve_agent(self, agent_id, *, description="A format test agent."):
        """Serves a CommandExecutor whose tasks are in `<agent_id>-tasks.db`, and yields it."""
        card = AgentCard(
            name=agent_id,
            description=description,
            version="1",
            capabilities=AgentCapabilities(streaming=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="commands", name="Commands", description="Runs a command.", tags=["test"])],
        )
        executor = CommandExecutor()
        engine = create_async_engine(f"sqlite+aiosqlite:///{self.directory / f'{agent_id}-tasks.db'}")
        try:
            store = DatabaseTaskStore(engine)
            await store.initialize()
            async with (
                contextlib.aclosing(self.create_agent(agent_id)) as agent,
                serve_at(agent.url, hopseal.a2a.serve(agent, card, executor, task_store=store)),
            ):
                yield executor
        finally:
            await engine.dispose()


class CommandExecutor(AgentExecutor):
    """Runs the command in a message's text. The frozen tasks were created by these commands."""

    def __init__(self):
        self.commands = []
        self.earlier_receipts = []

    async def execute(self, context, event_queue):
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        command = context.get_user_input()
        self.commands.append(command)
        match command.split():
            case ["reply", text]:
                await event_queue.enqueue_event(Message(message_id=text, role=Role.ROLE_AGENT, parts=[Part(text=text)]))
            case ["complete", text]:
                await task.add_artifact([Part(text=text)])
                await task.complete()
            case ["wait"]:
                await task.requires_input()
            case ["pay", *keys]:
                for key in keys or [None]:
                    await self._pay(key)
                await task.requires_input()

    async def _pay(self, key):
        try:
            await hopseal.caller().approve(PAYMENT, key=key)
        except hopseal.AlreadyRedeemed as error:
            self.earlier_receipts.append(error.receipt)
            raise

    async def cancel(self, context, event_queue):
        """There is nothing to clean up."""


def build_token_endpoint(refresh_token):
    """A third party that issues an access token for `refresh_token` only."""

    async def issue_token(request):
        form = dict(parse_qsl((await request.body()).decode()))
        if form.get("refresh_token") != refresh_token:
            return JSONResponse({"error": "invalid_grant"}, 400)
        return JSONResponse({"access_token": "calendar-access-token", "scope": form["scope"], "expires_in": 60})

    return Starlette(routes=[Route("/token", issue_token, methods=["POST"])])


async def send_message(client, text, message_id, **fields):
    """Returns the body of the HTTP+JSON response. `fields` are further members of the message."""
    message = {"messageId": message_id, "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    return (await client.post("/message:send", json={"message": message})).json()


async def wait_for_task_state(client, task_id, state):
    async with asyncio.timeout(30):
        while True:
            task = (await client.get(f"/tasks/{task_id}")).json()
            if task["status"]["state"] == state:
                return task
            await asyncio.sleep(0.05)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
