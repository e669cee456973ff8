"""The payments agent's process. It is run by path, because importing this package would import the whole broker."""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import uvicorn

import hopseal
from hopseal.wire.jose import PrivateKey
from hopseal_trip import payments


def serve_payments_agent() -> None:
    """Reads its settings as one line of JSON from standard input, so that the private key is never in a file."""
    settings_line = sys.stdin.readline()
    if not settings_line:
        return
    settings = json.loads(settings_line)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    agent = hopseal.Agent(
        issuer=settings["issuer"],
        agent_id="payments",
        key=PrivateKey.from_pem(settings["key"].encode()),
        url=settings["url"],
        state_directory=Path(settings["state_directory"]),
    )
    app = payments.create_app(agent, payments.Processor(Path(settings["processor_file"])))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    server.run([socket.socket(fileno=settings["socket_descriptor"])])


def _exit_with_parent() -> None:
    """Standard input reaches end of file when the parent exits, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    serve_payments_agent()
