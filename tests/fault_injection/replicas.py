"""Two `hopseal serve` processes on one database."""

import asyncio
import contextlib
import sys

import httpx

from hopseal_broker import cli
from tests.support.forked_processes import PROCESS_CONTEXT
from tests.support.processes import find_free_port


def _serve(config_file, port, mutations):
    for apply_mutation in mutations:
        apply_mutation()
    sys.argv = ["hopseal", "serve", "--config", str(config_file), "--port", str(port)]
    cli.main()


class Replica:
    def __init__(self, config_file):
        self.port = find_free_port()
        self.process = None
        self.mutations = ()
        self.at = f"http://127.0.0.1:{self.port}"
        self._config_file = config_file

    async def start(self):
        self.process = PROCESS_CONTEXT.Process(target=_serve, args=(self._config_file, self.port, self.mutations))
        self.process.start()
        await self.wait_until_ready()

    async def wait_until_ready(self):
        async with httpx.AsyncClient(verify=False) as http, asyncio.timeout(60):
            while True:
                assert self.process.is_alive(), "the broker exited unexpectedly"
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"{self.at}/health/ready")).status_code == 200:
                        return
                await asyncio.sleep(0.05)

    def kill(self):
        assert self.process.is_alive(), "the broker exited unexpectedly"
        self.process.kill()
        self.process.join()


class Replicas(list):
    def __init__(self, config_file):
        super().__init__(Replica(config_file) for _ in range(2))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self:
            if replica.process and replica.process.is_alive():
                replica.kill()
