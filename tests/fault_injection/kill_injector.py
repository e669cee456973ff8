"""Kills and restarts agents and brokers that the test started, and counts the phases that each kill interrupts."""

import asyncio
import os
import signal
import time
from collections import Counter
from typing import NamedTuple

from tests.fault_injection.agent_workers import AgentWorker
from tests.fault_injection.event_log import Phase
from tests.fault_injection.replicas import Replica

BROKER = "broker"
SIGTERM_RATE = 0.2
MAX_DOWNTIME_SECONDS = 0.3
MAX_INTERVAL_SECONDS = 0.5
PHASE_TIMEOUT_SECONDS = 10
# The SDK fails a task whose worker crashes 5 times in a row, so an order is exposed to fewer at each agent.
MAX_KILLS_PER_ORDER = 4


class Kill(NamedTuple):
    name: str
    target: AgentWorker | Replica
    phase: Phase | None  # The kill waits until the target has an execution in this phase.
    signal_number: signal.Signals


class KillInjector:
    def __init__(self, processes_by_name, event_log, orders, random):
        self.kill_counts = Counter()  # By process name and signal.
        self.phase_counts = Counter()  # The kills that interrupted at least one execution in each phase.
        self._processes_by_name = processes_by_name
        self._event_log = event_log
        self._orders = orders
        self._random = random
        self._restarts = {}

    async def run_kills(self, count):
        """Performs `count` kills. Within a round, each is the first whose process is running and in its phase."""
        while (remaining_count := count - self.kill_counts.total()) > 0:
            await self.perform_kills(self._plan_round()[:remaining_count])

    async def perform_kills(self, kills):
        """Each process restarts during the kills that follow, so several may be down at once."""
        pending_kills = list(kills)
        while pending_kills:
            await asyncio.sleep(self._random.uniform(0, MAX_INTERVAL_SECONDS))
            downtime = self._random.uniform(0, MAX_DOWNTIME_SECONDS)
            kill = await self._wait_for_possible_kill(pending_kills)
            pending_kills.remove(kill)
            self._signal_process(kill)
            self._restarts[kill.target] = asyncio.create_task(self._restart_process(kill, downtime))

    def plan_kill(self, name, phase=None, signal_number=None):
        signal_number = signal_number or (signal.SIGTERM if self._random.random() < SIGTERM_RATE else signal.SIGKILL)
        return Kill(name, self._random.choice(self._processes_by_name[name]), phase, signal_number)

    async def wait_for_restarts(self):
        await asyncio.gather(*self._restarts.values())

    def cancel_restarts(self):
        for restart in self._restarts.values():
            restart.cancel()

    def _list_open_orders(self):
        return [order for order in self._orders if not order.is_finished]

    def _plan_round(self):
        """A round has eight kills in a given phase and four at any moment. A shorter run has only the first few."""
        choose = self._random.choice
        targets = [
            ("payments", Phase.BEFORE_CHARGE),
            (BROKER, None),
            ("booking", Phase.DURING_DELEGATION),
            ("travel", choose([Phase.BEFORE_DELEGATION, Phase.AFTER_DELEGATION])),
            ("payments", Phase.AFTER_CHARGE),
            ("payments", Phase.BEFORE_REQUEST),
            ("payments", Phase.DURING_APPROVAL),
            ("booking", choose([Phase.BEFORE_DELEGATION, Phase.AFTER_DELEGATION])),
            ("travel", Phase.DURING_DELEGATION),
            (BROKER, None),
            *((choose(list(self._processes_by_name)), None) for _ in range(2)),
        ]
        return [self.plan_kill(name, phase) for name, phase in targets]

    async def _wait_for_possible_kill(self, kills):
        """After PHASE_TIMEOUT_SECONDS, any phase will do."""
        deadline = time.monotonic() + PHASE_TIMEOUT_SECONDS
        while True:
            for kill in kills:
                if not self._is_running(kill.target) or self._has_reached_kill_limit(kill.name):
                    continue
                if kill.phase in (None, *self._event_log.list_phases(kill.target.process.pid)):
                    return kill
                if time.monotonic() > deadline:
                    return kill
            await asyncio.sleep(0.02)

    def _is_running(self, target):
        restart = self._restarts.get(target)
        if restart and restart.done():
            self._restarts.pop(target).result()
        return target not in self._restarts

    def _has_reached_kill_limit(self, name):
        return any(order.kill_counts[name] >= MAX_KILLS_PER_ORDER for order in self._list_open_orders())

    def _signal_process(self, kill):
        process = kill.target.process
        assert process.is_alive(), f"{kill.name} exited unexpectedly"
        self.phase_counts.update(set(self._event_log.list_phases(process.pid)))
        os.kill(process.pid, kill.signal_number)
        self._event_log.append_event("kill", name=kill.name, target_pid=process.pid, signal=kill.signal_number.name)
        self.kill_counts[f"{kill.name} {kill.signal_number.name}"] += 1
        if kill.name != BROKER:
            for order in self._list_open_orders():
                order.kill_counts[kill.name] += 1

    async def _restart_process(self, kill, downtime):
        deadline = time.monotonic() + 60
        while kill.target.process.is_alive():
            assert time.monotonic() < deadline, f"{kill.name} did not exit within 60 s of {kill.signal_number.name}"
            await asyncio.sleep(0.02)
        await asyncio.sleep(downtime)
        await kill.target.start()
