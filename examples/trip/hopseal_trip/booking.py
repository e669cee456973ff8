"""The booking agent reserves the room, and has payments pay for it."""

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from starlette.types import ASGIApp

import hopseal
from hopseal_trip.cards import card

CARD = card("Booking", "book-hotel", "Reserves a hotel room and has it paid for.")


class Booking(AgentExecutor):
    def __init__(self, payments_url: str) -> None:
        self._payments_url = payments_url

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        await task.start_work()
        # Payments has no need to book trips, so its hop carries only the scope that it does need.
        payment = await hopseal.caller().delegate(
            self._payments_url, "Pay for two nights at Hotel Lisboa", scopes=["payments:charge"], key="payment"
        )
        # The text is an unverified claim by the payments agent. A receipt is signed by the broker.
        if not payment.receipts:
            await task.failed(task.new_agent_message([Part(text="The room was not paid for.")]))
            return
        await task.add_artifact([Part(text=f"Two nights at Hotel Lisboa are booked. {payment.text}")], name="booking")
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo: Hopseal stops `execute` and cancels the payment."""


def create_app(agent: hopseal.Agent, payments_url: str) -> ASGIApp:
    return hopseal.a2a.serve(agent, CARD, Booking(payments_url), scopes=["trips:book"], resume=True)
