"""A FastAPI service behind the middleware. It uses no A2A.

Its table in the broker's config:

    may_ask = { payment = "rooms:book" }
"""

from fastapi import FastAPI

import hopseal

NIGHTLY_PRICE = hopseal.Payment("95.00", "EUR", payee=hopseal.Payee(id="hotel-1", name="Hotel Lisboa"))


def create_app(agent: hopseal.Agent) -> FastAPI:
    app = FastAPI()
    app.add_middleware(hopseal.Middleware, agent=agent, scopes=["rooms:read"], public=["/health"])
    bookings: dict[str, list[str]] = {}

    @app.get("/health")
    async def get_health() -> str:
        return "ok"

    @app.get("/bookings")
    async def list_bookings() -> list[str]:
        return bookings.get(hopseal.caller().principal, [])

    @app.put("/bookings/{order_id}")
    async def create_booking(order_id: str) -> dict[str, str]:
        """Blocks until the user decides. `key` makes a retry in the same chain reuse the approval."""
        caller = hopseal.caller()
        await caller.require("rooms:book")
        receipt = await caller.approve(NIGHTLY_PRICE, key=order_id)
        bookings.setdefault(caller.principal, []).append(order_id)
        return {"receipt": receipt.id}

    return app
