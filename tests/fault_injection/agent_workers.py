"""Starts and inspects an agent's processes."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import httpx

from hopseal_broker.testing.loopback import create_client
from tests.fault_injection.agent_server import STATUS_PATH, run_agent
from tests.support.forked_processes import PROCESS_CONTEXT


class AgentWorker:
    def __init__(self, settings, mutations):
        self.name = settings.name
        self.process = None
        self._settings = settings
        self._mutations = mutations

    async def start(self):
        port = urlsplit(self._settings.url).port
        self.process = PROCESS_CONTEXT.Process(target=run_agent, args=(self._settings, port, self._mutations))
        self.process.start()
        async with asyncio.timeout(60):
            while True:
                assert self.process.is_alive(), f"{self.name} exited unexpectedly"
                with contextlib.suppress(httpx.TransportError):
                    if (await self.fetch_status())["pid"] == self.process.pid:
                        return
                await asyncio.sleep(0.03)

    async def fetch_status(self):
        """Returns the `pid` of whichever of the agent's workers responds, and the agent's `open_tasks`."""
        async with create_client() as http:
            return (await http.get(f"{self._settings.url}{STATUS_PATH}")).raise_for_status().json()

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()
