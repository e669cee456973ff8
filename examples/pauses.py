"""One agent that pauses in each way: for an action, for a payment up to a limit, and for a scope that it lacks.

Its table in the broker's config:

    may_ask = { action = "trips:book", payment = "payments:charge", scope = "trips:book" }
"""

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from starlette.types import ASGIApp

import hopseal
from hopseal_trip.cards import card

TAXI = hopseal.Payee(id="taxi-4417", name="Táxis Lisboa")


async def cancel_booking(caller: hopseal.Caller) -> str:
    """USER_CONSENT_REQUIRED: the user signs the action's name and every parameter."""
    await caller.approve(hopseal.Action("Cancel a booking", {"Hotel": "Hotel Lisboa", "Reference": "HL-2291"}))
    return "Booking HL-2291 is cancelled."


async def order_taxi(caller: hopseal.Caller) -> str:
    """USER_CONSENT_REQUIRED: the user signs a limit, and only the fare is redeemed."""

    async def get_fare() -> str:
        return "23.40"  # The final fare, which must be known before the approval expires.

    receipt = await caller.approve(hopseal.Payment("40.00", "EUR", payee=TAXI, up_to=True), amount=get_fare)
    return f"Paid {receipt.amount} {receipt.currency} for the taxi."


async def mail_itinerary(caller: hopseal.Caller) -> str:
    """AUTH_REQUIRED: if the chain lacks the scope, the user grants it for this one call."""
    await caller.require("mail:send", ask=True)
    return "The itinerary is on its way."


COMMANDS = {"cancel": cancel_booking, "taxi": order_taxi, "mail": mail_itinerary}


class Concierge(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        if command := COMMANDS.get(context.get_user_input()):
            text = await command(hopseal.caller())
            await task.complete(task.new_agent_message([Part(text=text)]))
        else:
            await task.reject(task.new_agent_message([Part(text=f"Say one of: {', '.join(COMMANDS)}.")]))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo."""


def create_app(agent: hopseal.Agent) -> ASGIApp:
    return hopseal.a2a.serve(agent, card("Concierge", "errands", "Runs errands during a trip."), Concierge())
