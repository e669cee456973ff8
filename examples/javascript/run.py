"""Runs trip.js against a throwaway broker and the three Python agents of examples/trip, all on loopback."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from hopseal_broker import files
from hopseal_broker.testing import LocalBroker
from hopseal_trip import booking, payments, travel

CLIENT = Path(__file__).with_name("trip.js")
BOOK, CHARGE = "trips:book", "payments:charge"
SCOPES = {BOOK: "Book travel for you", CHARGE: "Ask you to approve payments"}


def create_broker(directory: Path, *, callback_port: int = 8410, **settings: Any) -> LocalBroker:
    redirect_uri = f"http://127.0.0.1:{callback_port}/callback"
    agents: dict[str, dict[str, Any]] = {
        "app": {"name": "Trip Assistant", "redirect_uris": [redirect_uri], "may_call": {"travel": [BOOK, CHARGE]}},
        "travel": {"name": "Travel", "may_call": {"booking": [BOOK, CHARGE]}},
        "booking": {"name": "Booking", "may_call": {"payments": [CHARGE]}},
        "payments": {"name": "Payments", "may_ask": {"payment": CHARGE}},
    }
    return LocalBroker(directory, scopes=SCOPES, agents=agents, **settings)


async def host_agents(broker: LocalBroker, processor: payments.Processor) -> None:
    await broker.host("travel", travel.create_app(broker.agent("travel"), broker.url("booking")))
    await broker.host("booking", booking.create_app(broker.agent("booking"), broker.url("payments")))
    await broker.host("payments", payments.create_app(broker.agent("payments"), processor))


def build_client_environment(broker: LocalBroker) -> dict[str, str]:
    key_file = broker.config.directory / "app.pem"
    files.write_private(key_file, broker.keys["app"].to_pem())
    return {
        **os.environ,
        "HOPSEAL_ISSUER": broker.issuer,
        "HOPSEAL_AGENT_ID": "app",
        "HOPSEAL_KEY_FILE": str(key_file),
        "TRAVEL_URL": broker.url("travel"),
        "REDIRECT_URI": broker.config.agents["app"].redirect_uris[0],
    }


async def main(directory: Path) -> int:
    async with create_broker(directory) as broker:
        await host_agents(broker, payments.Processor())
        print(f"Create a passkey: {await broker.invite('alice')}", flush=True)
        client = await asyncio.create_subprocess_exec("node", CLIENT, env=build_client_environment(broker))
        return await client.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="hopseal-") as temporary_directory, contextlib.suppress(KeyboardInterrupt):
        sys.exit(asyncio.run(main(Path(temporary_directory))))
