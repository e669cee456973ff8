"""Starts and kills the process that runs the demo's payments agent."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from typing import Self

from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH

from hopseal_broker.errors import OperatorError
from hopseal_broker.testing import LocalBroker
from hopseal_broker.testing.loopback import bind_socket, create_client

EXIT_POLL_SECONDS = 0.1
_WORKER_SCRIPT = Path(__file__).with_name("payments_worker.py")


class PaymentsProcess:
    """Owns the agent's listening socket, as a process supervisor does, so that its port survives a restart.

    Leaving the `with` block kills every process that it has spawned.
    """

    def __init__(self, processor_file: Path) -> None:
        self.processor_file = processor_file
        self._socket = bind_socket()
        self._socket.listen()
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._running: subprocess.Popen[bytes] | None = None
        self._standby: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.spawn_standby()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_processes()
        self._socket.close()

    def kill_processes(self) -> None:
        for process in (self._running, self._standby):
            if process is not None:
                _kill_process(process)

    def spawn_standby(self) -> subprocess.Popen[bytes]:
        """Spawns the next process early, because its imports are slow. It opens no state until `start_agent`."""
        # -P keeps this package's modules off sys.path. In its own session, the process gets no signal from Ctrl-C.
        self._standby = self._standby or subprocess.Popen(  # noqa: S603 - the arguments are constants.
            [sys.executable, "-P", _WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._socket.fileno()],
            start_new_session=True,
        )
        return self._standby

    async def start_agent(self, broker: LocalBroker) -> int:
        """Returns the process ID once the agent serves its card. Raises OperatorError if the process exits first."""
        process = self._running = self.spawn_standby()
        self._standby = None
        settings = {
            "issuer": broker.issuer,
            "key": broker.keys["payments"].to_pem().decode(),
            "url": self.url,
            "state_directory": str(broker.state_directory),
            "processor_file": str(self.processor_file),
            "socket_descriptor": self._socket.fileno(),
        }
        if process.stdin and process.poll() is None:
            process.stdin.write(f"{json.dumps(settings)}\n".encode())
        async with create_client() as http:
            # The connection waits in the socket's backlog until the process accepts it.
            request = asyncio.create_task(http.get(self.url + AGENT_CARD_WELL_KNOWN_PATH))
            try:
                while not request.done():
                    if process.poll() is not None:
                        raise OperatorError(f"The payments agent exited at startup, with status {process.returncode}.")
                    await asyncio.wait([request], timeout=EXIT_POLL_SECONDS)
                request.result().raise_for_status()
            finally:
                request.cancel()
        return process.pid

    def kill_agent(self) -> int:
        """Sends SIGKILL to the running process, waits for its exit, and returns its process ID."""
        if self._running is None:
            raise RuntimeError("kill_agent requires an earlier call of start_agent.")
        _kill_process(self._running)
        return self._running.pid


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with process:  # Closes the pipe, and reaps the process.
        process.kill()
