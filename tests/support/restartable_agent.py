"""An agent in the test's own process that can be shut down, as by SIGTERM, and started again on the same state."""

import asyncio

from starlette.responses import Response

import hopseal
from tests.support.a2a_harness import ReplaceableApp, ScriptedExecutor, build_card


class RestartableAgent:
    def __init__(self, broker, name, body):
        self.executor = ScriptedExecutor(body)
        self._broker = broker
        self._name = name
        self._app = ReplaceableApp(Response(status_code=503))
        self._lifespan = None

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await self._app(scope, receive, send)

    async def start(self, *, resume=True, **options):
        self.agent = hopseal.Agent(
            issuer=self._broker.issuer,
            agent_id=self._name,
            key=self._broker.keys[self._name],
            url=self._broker.url(self._name),
        )
        app = hopseal.a2a.serve(self.agent, build_card(), self.executor, resume=resume, **options)
        self._commands, events = asyncio.Queue(), asyncio.Queue()
        self._lifespan = asyncio.create_task(app({"type": "lifespan"}, self._commands.get, events.put))
        self._commands.put_nowait({"type": "lifespan.startup"})
        assert (await events.get())["type"] == "lifespan.startup.complete"
        self._app.replace(app)

    async def stop(self):
        if self._lifespan:
            self._app.replace(Response(status_code=503))
            self._commands.put_nowait({"type": "lifespan.shutdown"})
            await self._lifespan
            await self.agent.aclose()
            self._lifespan = None

    async def restart(self, **options):
        await self.stop()
        await self.start(**options)
