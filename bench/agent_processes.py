"""Runs the benchmark's agents as processes, and builds requests for them."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Literal

from bench.deployment import Deployment, deploy_broker
from bench.load import encode_post_request
from hopseal.wire.dpop import make_proof
from tests.support.processes import find_free_port, wait_until_listening

AGENT_IDS = ("travel", "booking", "payments")
TEXT = "Two nights in Lisbon"

type StockStore = Literal["SQLite", "memory"]


def allocate_urls() -> dict[str, str]:
    return {name: f"http://127.0.0.1:{find_free_port()}" for name in AGENT_IDS}


def deploy_broker_for_agents(urls: Mapping[str, str]) -> contextlib.AbstractAsyncContextManager[Deployment]:
    return deploy_broker(agents={name: {"url": url} for name, url in urls.items()})


@contextlib.asynccontextmanager
async def run_agent(
    name: str,
    urls: Mapping[str, str],
    callee: str | None,
    variant: Deployment | StockStore,
    *,
    module: str = "bench.agent",
) -> AsyncIterator[int]:
    """Yields the process ID. With a `Deployment` as `variant`, the agent runs under `serve` with default settings."""
    with tempfile.TemporaryDirectory(prefix="hopseal-bench-") as directory:
        environment = dict(os.environ)
        if isinstance(variant, Deployment):
            key_file = variant.local_broker.config_file.with_name(f"{name}.pem")
            key_file.write_bytes(variant.local_broker.keys[name].to_pem())
            environment |= {
                "HOPSEAL_ISSUER": variant.local_broker.issuer,
                "HOPSEAL_AGENT_ID": name,
                "HOPSEAL_KEY_FILE": str(key_file),
                "HOPSEAL_AGENT_URL": urls[name],
                "HOPSEAL_STATE_DIR": directory,
            }
        elif variant == "SQLite":
            environment["TASK_DATABASE_URL"] = f"sqlite+aiosqlite:///{directory}/tasks.db"
        arguments = [urls[name], *([urls[callee]] if callee else [])]
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", module, *arguments, env=environment)
        async with wait_until_listening(process, f"{urls[name]}/.well-known/agent-card.json"):
            yield process.pid


def build_message_body(text: str = TEXT) -> str:
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}})


def build_request(url: str, **headers: str) -> bytes:
    return encode_post_request(
        url, {"Content-Type": "application/json", "A2A-Version": "1.0", **headers}, build_message_body()
    )


def build_signed_request(broker: Deployment, url: str, hop: str) -> bytes:
    proof = make_proof(broker.local_broker.keys["app"], "POST", url, token=hop)
    return build_request(url, Authorization=f"DPoP {hop}", DPoP=proof)
