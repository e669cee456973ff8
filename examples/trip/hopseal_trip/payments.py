"""The payments agent requests the user's approval, and charges once."""

import asyncio
import sqlite3
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from starlette.types import ASGIApp

import hopseal
from hopseal_trip.cards import card

CARD = card("Payments", "pay", "Pays a hotel, once the user has approved.")
HOTEL = hopseal.Payee(id="PT50000201231234567890154", name="Hotel Lisboa")
PRICE = hopseal.Payment("412.50", "EUR", payee=HOTEL, description="Two nights in Lisbon")


@dataclass(frozen=True)
class Charge:
    principal: str
    amount: str
    currency: str
    payee: hopseal.Payee


class Processor:
    """A fake payment processor. Like a real one, it charges once for each idempotency key.

    With `database_file`, its charges outlive the agent's process, as a real one's do. Otherwise they are in memory.
    """

    def __init__(self, database_file: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(database_file or ":memory:", autocommit=True, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS charges"
            " (idempotency_key TEXT PRIMARY KEY, principal, amount, currency, payee_id, payee_name)"
        )

    @property
    def charges(self) -> dict[str, Charge]:
        """Every charge by its idempotency key, oldest first."""
        with self._lock:
            rows = self._database.execute("SELECT * FROM charges ORDER BY rowid").fetchall()
        return {
            key: Charge(principal, amount, currency, hopseal.Payee(id=payee_id, name=payee_name))
            for key, principal, amount, currency, payee_id, payee_name in rows
        }

    async def charge(self, charge: Charge, *, idempotency_key: str) -> None:
        """Does nothing if `idempotency_key` was used for an equal `charge`. Raises ValueError if for another."""
        row = (idempotency_key, charge.principal, charge.amount, charge.currency, charge.payee.id, charge.payee.name)
        if await asyncio.to_thread(self._insert_if_new, row) != row:
            raise ValueError(f"idempotency_key {idempotency_key!r} was used for a different charge.")

    def _insert_if_new(self, row: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the stored row that has the idempotency key of `row`."""
        with self._lock:
            self._database.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", row)
            return tuple(self._database.execute("SELECT * FROM charges WHERE idempotency_key = ?", row[:1]).fetchone())


class Payments(AgentExecutor):
    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        await task.start_work()
        # After a restart `execute` runs again. This call then finds the same approval, or returns the same receipt.
        receipt = await hopseal.caller().approve(PRICE)
        # Charge what the receipt says: that is what the user signed.
        charge = Charge(receipt.principal, receipt.amount, receipt.currency, receipt.payee)
        await self._processor.charge(charge, idempotency_key=receipt.id)
        text = f"Paid {receipt.amount} {receipt.currency} to {receipt.payee.name}."
        await task.add_artifact([Part(text=text)], name="payment")
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo: Hopseal stops `execute` and withdraws the approval."""


def create_app(agent: hopseal.Agent, processor: Processor) -> ASGIApp:
    return hopseal.a2a.serve(agent, CARD, Payments(processor), scopes=["payments:charge"], resume=True)
