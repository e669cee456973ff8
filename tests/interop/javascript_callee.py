"""Runs javascript_callee.mjs, and builds the cards of the agents that it serves."""

import contextlib
import json
from pathlib import Path

from tests.interop.openid_client import run_process

INTERFACE_PATHS = {"JSONRPC": "/rpc", "HTTP+JSON": "/rest"}


def build_card_document(url, *, version="1.0", binding="JSONRPC", streaming=True, extensions=()):
    interface = {"url": url + INTERFACE_PATHS[binding], "protocolBinding": binding, "protocolVersion": version}
    return {
        "name": "Callee",
        "description": "Sends the parts that the request specifies.",
        "version": "1.0.0",
        "supportedInterfaces": [interface],
        "capabilities": {"streaming": streaming, "extensions": list(extensions)},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "send", "name": "Send", "description": "Sends parts.", "tags": ["test"]}],
    }


@contextlib.asynccontextmanager
async def run_javascript_callees(node, port, agents):
    settings = json.dumps({"port": port, "agents": agents})
    async with run_process(node, Path(__file__).with_suffix(".mjs"), settings) as process:
        assert await process.stdout.readline() == b"listening\n", "node exited. Its stderr has the cause."
        yield
