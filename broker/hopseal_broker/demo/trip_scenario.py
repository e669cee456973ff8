"""Runs the trip example and prints each step."""

import time

import hopseal
from hopseal_broker.admin import formatting
from hopseal_broker.demo.payments_process import PaymentsProcess
from hopseal_broker.demo.users import DemoUser
from hopseal_broker.store.audit import reports
from hopseal_broker.store.oauth import chains
from hopseal_broker.testing import LocalBroker
from hopseal_trip import booking, payments, travel
from hopseal_trip.assistant import Assistant

BOOK = "trips:book"
CHARGE = "payments:charge"
SCOPES = {BOOK: "Book travel for you", CHARGE: "Ask you to approve payments"}
AGENTS: dict[str, dict[str, object]] = {
    "app": {"name": "Trip Assistant", "may_call": {"travel": [BOOK, CHARGE]}},
    "travel": {"name": "Travel", "may_call": {"booking": [BOOK, CHARGE]}},
    "booking": {"name": "Booking", "may_call": {"payments": [CHARGE]}},
    "payments": {"name": "Payments", "may_ask": {"payment": CHARGE}},
    "mallory": {"name": "Mallory"},
}


class TripScenario:
    def __init__(self, broker: LocalBroker, payments_process: PaymentsProcess) -> None:
        self._broker = broker
        self._payments_process = payments_process
        self._processor = payments.Processor(payments_process.processor_file)
        self.assistant = Assistant(broker.agent("app"), broker.url("travel"), f"{broker.url('app')}/callback")

    async def start_agents(self) -> None:
        broker = self._broker
        await broker.host("travel", travel.create_app(broker.agent("travel"), broker.url("booking")))
        await broker.host("booking", booking.create_app(broker.agent("booking"), broker.url("payments")))
        await self._payments_process.start_agent(broker)
        self._payments_process.spawn_standby()
        print(f"The broker is at {self._broker.issuer}, beside three A2A agents: travel, booking and payments.\n")

    async def run(self, alice: DemoUser) -> bool:
        """Returns True if the charges are exactly those that Alice approved."""
        session: dict[str, str] = {}
        print("1. Alice enrols a passkey and signs in.")
        await alice.enrol()
        print("2. She allows the Trip Assistant to act for her.")
        try:
            callback_url = await alice.allow(await self.assistant.sign_in(session))
            chain = await self.assistant.callback(session, callback_url)
        except hopseal.BrokerError as error:
            print(f"   No chain was started. {error}")
            return error.code == "access_denied"
        print(f"3. The app calls travel, travel calls booking, and booking calls payments, for {chain.principal}.")
        await self.assistant.book(session, "Two nights in Lisbon")
        async for notice in self.assistant.notices(session):
            print(f"4. {notice.asker} requests a payment. A {notice.state} notice propagates to the app.")
            await self._restart_payments_agent()
            print("6. Alice's inbox shows the path, the amount and the payee. Approving requires her passkey.")
            await alice.decide_approval(notice.url)
        succeeded = await self._report_outcome(session)
        await self._print_chain(chain.id)
        await self.assistant.sign_out(session)
        return succeeded

    async def _restart_payments_agent(self) -> None:
        process_id = self._payments_process.kill_agent()
        print(f"5. The payments agent, process {process_id}, is killed with SIGKILL during the pause.", flush=True)
        process_id = await self._payments_process.start_agent(self._broker)
        print(f"   It restarts as process {process_id}, and resumes the task with the same approval.")

    async def _report_outcome(self, session: dict[str, str]) -> bool:
        try:
            outcome = await self.assistant.outcome(session)
        except hopseal.NotApproved as error:
            print(f"7. {error} Charges made: {len(self._processor.charges)}.")
            return not self._processor.charges
        for receipt in outcome.receipts:
            payment_summary = f"{receipt.amount} {receipt.currency} to {receipt.payee.name}"
            print(f"7. payments redeems the approval: {payment_summary}, via {' → '.join(receipt.path)}.")
        print(f"8. Charges made: {len(self._processor.charges)}. The app receives: {outcome.text}")
        return len(outcome.receipts) == 1 and list(self._processor.charges) == [outcome.receipts[0].id]

    async def _print_chain(self, chain_id: str) -> None:
        store = self._broker.broker.store
        if chain := await store.read(chains.get_chain, chain_id):
            print("\nThe broker's record. Each hop was revoked when its task ended.\n")
            report = await store.read(reports.build_chain_report, chain, now=time.time())
            print(formatting.format_chain_tree(report))
