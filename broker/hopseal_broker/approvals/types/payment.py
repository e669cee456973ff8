"""The `payment` approval type, which counts against its chain's budget."""

from typing import override

from hopseal.wire.authorization_details import Budget, Payee, Payment
from hopseal.wire.money import format_amount
from hopseal_broker.approvals.handler import ApprovalHandler
from hopseal_broker.errors import InvalidAuthorizationDetails
from hopseal_broker.rules.policy import Policy
from hopseal_broker.store.approvals import budgets, chain_payments
from hopseal_broker.store.models import Approval
from hopseal_broker.store.oauth import chains
lazy from hopseal_broker.broker import Broker


class PaymentHandler(ApprovalHandler[Payment]):
    details_class = Payment

    @classmethod
    @override
    def build_sample(cls, policy: Policy, asker: str) -> Payment:
        return Payment("1", "EUR", Payee("any", "any"))

    @override
    def get_minor_units(self) -> int:
        return self.details.minor_units

    @override
    def check_budget(self, budget: Budget, *, committed_units: int) -> None:
        payment = self.details
        if payment.currency != budget.currency:
            raise InvalidAuthorizationDetails(
                f"The chain's budget is in {budget.currency}, and this payment's currency is {payment.currency}.",
                reason="over_budget",
            )
        remaining_units = budget.minor_units - committed_units
        if payment.minor_units > remaining_units:
            raise InvalidAuthorizationDetails(
                f"The chain's budget has {format_amount(remaining_units, budget.currency)} {budget.currency} left, "
                f"less than the requested amount {payment.amount} {payment.currency}.",
                reason="over_budget",
            )

    @override
    async def get_page_context(self, broker: Broker, approval: Approval, *, now: float) -> dict[str, object]:
        other_payments = await broker.store.read(chain_payments.list_other_payments, approval, now=now)
        return {"other_payments": other_payments, **await self._get_budget_context(broker, approval, now=now)}

    async def _get_budget_context(self, broker: Broker, approval: Approval, *, now: float) -> dict[str, object]:
        chain = await broker.store.read(chains.get_chain, approval.chain_id)
        budget = chain.parsed_budget if chain else None
        if budget is None:
            return {"budget": None}
        # The sum includes this approval, because it is open.
        committed_units = await broker.store.read(budgets.sum_committed_units, approval.chain_id, now=now)
        return {"budget": budget, "remaining_units": max(0, budget.minor_units - committed_units)}

    @override
    def validate_redemption(self, actual: Payment) -> Payment:
        approved = self.details
        if actual.currency != approved.currency:
            raise _build_mismatch_error("currency", f"expected {approved.currency}, got {actual.currency}")
        is_within_limit = approved.up_to and actual.minor_units <= approved.minor_units
        if actual.minor_units != approved.minor_units and not is_within_limit:
            raise _build_mismatch_error("amount", f"expected {self._format_amount()}, got {actual.amount}")
        if actual.payee.id != approved.payee.id:
            raise _build_mismatch_error("payee.id", "it must match exactly, including case")
        # The receipt records the payee name and description that the user saw, not those in `actual`.
        return approved.with_exact_amount(actual.amount)

    @override
    def get_redeemed_details(self, approval: Approval) -> Payment:
        return self.details.with_exact_amount(format_amount(approval.minor_units, self.details.currency))

    @override
    def format_summary(self) -> str:
        payee = self.details.payee
        return f"{self._format_amount()} to {payee.name!r}, ID {payee.id!r}"

    def _format_amount(self) -> str:
        prefix = "up to " if self.details.up_to else ""
        return f"{prefix}{self.details.amount} {self.details.currency}"


def _build_mismatch_error(member: str, explanation: str) -> InvalidAuthorizationDetails:
    return InvalidAuthorizationDetails(f"The {member} is not what was approved: {explanation}. Nothing was spent.")
