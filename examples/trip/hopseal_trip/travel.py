"""The travel agent plans the trip, and delegates the hotel reservation to booking."""

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from starlette.types import ASGIApp

import hopseal
from hopseal_trip.cards import card

CARD = card("Travel", "plan-trip", "Plans a trip and has it booked.")


class Travel(AgentExecutor):
    def __init__(self, booking_url: str) -> None:
        self._booking_url = booking_url

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        await task.start_work()
        # If a downstream agent requests an approval, this task pauses too.
        # After a restart `execute` runs again, and this call reattaches to the task that it started.
        booking = await hopseal.caller().delegate(self._booking_url, context.get_user_input(), key="hotel")
        await task.add_artifact([Part(text=f"Your trip is ready. {booking.text}")], name="itinerary")
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo: Hopseal stops `execute` and cancels the booking."""


def create_app(agent: hopseal.Agent, booking_url: str) -> ASGIApp:
    return hopseal.a2a.serve(agent, CARD, Travel(booking_url), scopes=["trips:book"], resume=True)
