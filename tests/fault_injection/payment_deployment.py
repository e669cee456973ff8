"""An app, three agents and two brokers, with clients that place orders."""

import asyncio
import contextlib
import time
from collections import Counter
from random import Random

from sqlalchemy import select

import hopseal
from hopseal_broker.store.engine.database import Database
from hopseal_broker.store.models import Approval
from hopseal_broker.testing import Person
from hopseal_broker.testing.loopback import bind_socket, serve_app
from tests.fault_injection import payment_invariants
from tests.fault_injection.agent_server import AgentSettings
from tests.fault_injection.agent_workers import AgentWorker
from tests.fault_injection.event_log import EventLog, Processor
from tests.fault_injection.kill_injector import BROKER, KillInjector
from tests.fault_injection.load_balancer import LoadBalancer, ReverseProxy
from tests.fault_injection.order_clients import OrderClient, retry_until_available
from tests.fault_injection.request_history import History
from tests.support.agent_processes import CALLEES

SETTLE_TIMEOUT_SECONDS = 60


class PaymentDeployment:
    """Writes each agent's log, and events.jsonl with every phase, charge and kill, to `directory`."""

    def __init__(self, broker, provider, user, replicas, directory, seed):
        self.orders = []
        self._broker = broker
        self._provider = provider
        self._user = user
        self._replicas = replicas
        self._directory = directory
        self._seed = seed
        self._history = History()
        self._event_log = EventLog(directory / "events.jsonl")
        self._workers_by_name = {}
        self._open_tasks = []
        self.processor = Processor(self._event_log)
        self.injector = None

    def configure_agents(self, *, cluster=None, worker_count=1, mutations=()):
        """With a PostgreSQL `cluster`, each agent has a task store there instead of a state file."""
        for name, callee in CALLEES.items():
            settings = AgentSettings(
                name=name,
                issuer=self._broker.issuer,
                url=self._broker.url(name),
                key_pem=self._broker.keys[name].to_pem(),
                callee_url=callee and self._broker.url(callee),
                directory=self._directory,
                task_database_url=cluster and cluster.create_database().replace("://", "+psycopg://"),
                # With a short timeout on a busy machine, one live worker could take another for dead.
                heartbeat_timeout=1 if worker_count == 1 else 4,
                seed=self._seed,
            )
            self._workers_by_name[name] = [AgentWorker(settings, mutations) for _ in range(worker_count)]
        processes_by_name = {BROKER: self._replicas, **self._workers_by_name}
        self.injector = KillInjector(processes_by_name, self._event_log, self.orders, Random(f"{self._seed} kills"))

    @contextlib.asynccontextmanager
    async def run_load(self, *, client_count):
        """Places orders during the block. On exit, waits for every order and task to end, and lists the receipts."""
        async with self._run_processes() as user:
            stop_event, first_order_index = asyncio.Event(), len(self.orders)
            async with asyncio.TaskGroup() as clients:
                for index in range(client_count):
                    seed = f"{self._seed} client {index} from {first_order_index}"
                    client = OrderClient(self._broker, self._provider, user, self.orders, self._history.counts, seed)
                    clients.create_task(client.run(stop_event))
                yield
                stop_event.set()
                await self.injector.wait_for_restarts()
            await self._wait_for_tasks_to_end()
            await self._fetch_chain_receipts()

    def find_violations(self):
        database = Database.open(self._broker.config.database, self._broker.config.directory)
        with database.open_connection() as connection:
            approvals = connection.execute(select(Approval.id, Approval.chain_id, Approval.state)).all()
        database.engine.dispose()
        violations = payment_invariants.find_violations(self.orders, self.processor.list_charges(), approvals)
        violations |= {"task left open": self._open_tasks, "server error": self._history.server_errors}
        return {kind: cases for kind, cases in violations.items() if cases}

    def format_report(self):
        charges = self.processor.list_charges()
        cancel_times = {order.id: order.cancel_acknowledged_at for order in self.orders if order.cancel_acknowledged_at}
        cancelled_charges = [charge for charge in charges if charge.order_id in cancel_times]
        other_counts = self._history.counts | Counter(
            {
                "charges": len(charges),
                "deduplicated charge attempts": len(self.processor.list_attempts()) - len(charges),
                "charges of cancelled orders": len(cancelled_charges),
                "charges after an acknowledged cancel": sum(
                    charge.attempted_at > cancel_times[charge.order_id] for charge in cancelled_charges
                ),
            }
        )
        counters = {
            f"{self.injector.kill_counts.total()} kills": self.injector.kill_counts,
            "Kills by interrupted phase": self.injector.phase_counts,
            f"{len(self.orders)} orders": Counter(order.outcome.partition("(")[0] for order in self.orders),
            "Other counts": other_counts,
        }
        lines = [
            f"{title}: {', '.join(f'{name} {count}' for name, count in sorted(counter.items()))}"
            for title, counter in counters.items()
        ]
        return "\n".join([f"Seed {self._seed}, with logs in {self._directory}", *lines])

    @contextlib.asynccontextmanager
    async def _run_processes(self):
        load_balancer = LoadBalancer(self._replicas, self._history, Random(f"{self._seed} network"))
        user = Person(self._broker.issuer, self._user.passkey, transport=load_balancer)
        user.http.cookies = self._user.http.cookies
        async with self._broker.stopped(), user, contextlib.AsyncExitStack() as stack:
            proxy_socket = bind_socket(self._broker.port)
            await stack.enter_async_context(serve_app(ReverseProxy(load_balancer), proxy_socket, lifespan="off"))
            for workers in self._workers_by_name.values():
                for worker in workers:
                    stack.callback(worker.close)
            stack.callback(self.injector.cancel_restarts)
            await asyncio.gather(*(replica.start() for replica in self._replicas))
            for workers in zip(*self._workers_by_name.values(), strict=True):  # An agent's first creates its tables.
                await asyncio.gather(*(worker.start() for worker in workers))
            yield user

    async def _wait_for_tasks_to_end(self):
        """A task that is still open could charge after the checker has run."""
        deadline = time.monotonic() + SETTLE_TIMEOUT_SECONDS
        while True:
            self._open_tasks = [
                f"{task_key} at {name}"
                for name, workers in self._workers_by_name.items()
                for task_key in (await workers[0].fetch_status())["open_tasks"]
            ]
            if not self._open_tasks or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.1)

    async def _fetch_chain_receipts(self):
        for order in self.orders:
            for chain in order.chains:
                resumed_chain = hopseal.Chain.resume(self._broker.agent("app"), chain.save())
                receipts = await retry_until_available(resumed_chain.list_receipts)
                order.chain_receipts |= {receipt.id: receipt for receipt in receipts}
