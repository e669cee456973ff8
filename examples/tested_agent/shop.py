"""An agent that sells one book, once the user has approved the payment."""

from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentSkill, Part
from starlette.types import ASGIApp

import hopseal

CARD = AgentCard(
    name="Bookshop",
    description="Sells a book.",
    version="1.0.0",
    capabilities=AgentCapabilities(streaming=True, push_notifications=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="sell", name="Sell", description="Sells a book.", tags=["books"])],
)
PRICE = hopseal.Payment("18.00", "EUR", payee=hopseal.Payee(id="shop-1", name="Bookshop"))


class Shop(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = TaskUpdater(event_queue, context.task_id or "", context.context_id or "")
        receipt = await hopseal.caller().approve(PRICE)
        await task.complete(task.new_agent_message([Part(text=f"Paid {receipt.amount} {receipt.currency}.")]))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to undo."""


def create_app(agent: hopseal.Agent) -> ASGIApp:
    return hopseal.a2a.serve(agent, CARD, Shop())
