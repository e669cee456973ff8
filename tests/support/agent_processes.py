"""Runs test agents as uvicorn processes, at their registered URLs."""

import asyncio
import contextlib
import os
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from hopseal.http.responses import get_tls_context
from tests.support.processes import find_free_port

CALLEES = {"travel": "booking", "booking": "payments", "payments": None}


class AgentProcesses:
    def __init__(self, broker, directory):
        self._broker = broker
        self._directory = directory
        self._processes = {}
        self._effects_file = directory / "effects"
        self._effects_file.touch()

    def list_effects(self):
        return self._effects_file.read_text().splitlines()

    async def start(self, *names, factory="create_agent_app", workers=1, has_database=False):
        await asyncio.gather(*(self._start_process(name, factory, workers, has_database) for name in names))

    async def kill(self, name):
        self._processes[name].kill()
        await self.wait_for_exit(name)

    async def terminate(self, name):
        with contextlib.suppress(ProcessLookupError):
            self._processes[name].terminate()
        await self.wait_for_exit(name)

    async def wait_for_exit(self, name):
        await self._processes[name].wait()

    async def aclose(self):
        await asyncio.gather(*map(self.terminate, self._processes))

    async def _start_process(self, name, factory, workers, has_database):
        url, key_file = self._broker.url(name), self._directory / f"{name}.pem"
        key_file.write_bytes(self._broker.keys[name].to_pem())
        environment = {
            "HOPSEAL_ISSUER": self._broker.issuer,
            "HOPSEAL_AGENT_ID": name,
            "HOPSEAL_KEY_FILE": str(key_file),
            "HOPSEAL_AGENT_URL": url,
            "CALLEE_URL": self._broker.url(CALLEES[name]) if CALLEES[name] else "",
            "EFFECTS_FILE": str(self._effects_file),
            "TASK_DATABASE_URL": f"sqlite+aiosqlite:///{self._directory}/{name}.db" if has_database else "",
        }
        process = self._processes[name] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "--factory", f"tests.support.scripted_agent:{factory}"),
            *(f"--port={urlsplit(url).port}", f"--workers={workers}", "--log-level=warning"),
            *("--timeout-graceful-shutdown=1", "--timeout-worker-healthcheck=60"),
            env=os.environ | environment,
        )
        process_ids = set()
        async with asyncio.timeout(90):
            while len(process_ids) < workers:
                assert process.returncode is None, f"{name} did not start"
                with contextlib.suppress(httpx.TransportError):
                    process_ids.add((await request_on_new_connection("GET", url)).headers["process-id"])
                await asyncio.sleep(0.05)


async def request_on_new_connection(method, url, **options):
    """Sends a request on a new connection, which any worker may accept."""
    async with httpx.AsyncClient(verify=get_tls_context(), timeout=30) as http:
        return await http.request(method, url, **options)


@pytest.fixture
def process_settings(settings):
    """The broker's settings, with agent URLs on ports that this process has not bound."""
    urls = {name: {"url": f"http://127.0.0.1:{find_free_port()}"} for name in CALLEES}
    return settings | {"agents": {name: table | urls.get(name, {}) for name, table in settings["agents"].items()}}
