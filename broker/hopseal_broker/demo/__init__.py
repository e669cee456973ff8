"""`hopseal demo`: the trip example on a real broker, all on loopback."""

import asyncio
import logging
import signal
import tempfile
from pathlib import Path

from hopseal_broker.demo import rejected_requests
from hopseal_broker.demo.payments_process import PaymentsProcess
from hopseal_broker.demo.trip_scenario import AGENTS, SCOPES, TripScenario
from hopseal_broker.demo.users import InteractiveUser, ScriptedUser
from hopseal_broker.testing import LocalBroker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


async def run_demo(*, browser: bool) -> bool:
    """Returns True if the trip behaved correctly and every invalid request was rejected.

    A signal in `_STOP_SIGNALS` stops the demo. Its processes and files are removed in every case.
    """
    loop = asyncio.get_running_loop()
    stop_requested = asyncio.Event()
    for signal_number in _STOP_SIGNALS:
        loop.add_signal_handler(signal_number, stop_requested.set)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="hopseal-demo-") as directory,
            PaymentsProcess(Path(directory, "processor.db")) as payments_process,
        ):
            agents = AGENTS | {"payments": AGENTS["payments"] | {"url": payments_process.url}}
            async with LocalBroker(Path(directory), agents=agents, scopes=SCOPES) as broker:
                try:
                    return await _run_until_stopped(broker, payments_process, stop_requested, browser=browser)
                finally:
                    payments_process.kill_processes()  # Before the broker stops, or the agent would log an outage.
    finally:
        logging.disable(logging.NOTSET)
        for signal_number in _STOP_SIGNALS:
            loop.remove_signal_handler(signal_number)


async def _run_until_stopped(
    broker: LocalBroker, payments_process: PaymentsProcess, stop_requested: asyncio.Event, *, browser: bool
) -> bool:
    """Only the scenarios are cancelled, so that no signal interrupts the broker's startup or the cleanup."""
    scenarios = asyncio.create_task(_run_scenarios(broker, payments_process, browser=browser))
    stop_signal = asyncio.create_task(stop_requested.wait())
    try:
        await asyncio.wait([scenarios, stop_signal], return_when=asyncio.FIRST_COMPLETED)
        if not scenarios.done():
            print("\nThe demo was interrupted.")
            logging.disable()  # The servers would log a traceback for each stream that their shutdown aborts.
            return False
        has_passed = scenarios.result()
        if browser:
            # The open page links to the receipt, the inbox and the account.
            account_url = broker.config.url("/account")
            print(f"\nThe pages are still served, at {account_url}. Press Ctrl-C to stop.", flush=True)
            await stop_signal
        return has_passed
    finally:
        scenarios.cancel()
        stop_signal.cancel()
        await asyncio.wait([scenarios, stop_signal])


async def _run_scenarios(broker: LocalBroker, payments_process: PaymentsProcess, *, browser: bool) -> bool:
    trip = TripScenario(broker, payments_process)
    await trip.start_agents()
    trip_succeeded = await trip.run(InteractiveUser(broker) if browser else ScriptedUser(broker))
    all_rejected = await rejected_requests.show_rejected_requests(broker, trip.assistant)
    return trip_succeeded and all_rejected
