"""What a user selected on the consent form. It can only downscope the app's request."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, urlencode

from hopseal.wire import money
from hopseal.wire.authorization_details import Budget
from hopseal_broker.pages.rendering.amount_format import AmountFormat
from hopseal_broker.rules.downscoping import Scopes

# Carries the choices through a sign-in. Unlike a cookie, the URL belongs to one request in one tab.
CHOICES_PARAMETER = "hopseal_choices"
MAX_BUDGET_LENGTH = 24


@dataclass(frozen=True, slots=True)
class ConsentChoices:
    scopes: Scopes
    budget_text: str | None = None

    @classmethod
    def parse_form(cls, encoded: str, requested_scopes: Scopes) -> Self:
        fields = parse_qs(encoded, keep_blank_values=True)
        budget_text = " ".join(fields["budget"]) if "budget" in fields else None
        return cls(requested_scopes.intersection(fields.get("scope", ())), budget_text)

    def encode_form(self) -> str:
        """Never empty, because an empty parameter counts as omitted and would select every scope again."""
        budget = {} if self.budget_text is None else {"budget": self.budget_text[:MAX_BUDGET_LENGTH]}
        return urlencode({"scope": sorted(self.scopes) or [""], **budget}, doseq=True)

    def resolve_budget(self, requested: Budget | None, amount_format: AmountFormat) -> Budget | None:
        """Returns the entered budget. Raises ValueError, with a message for the user, if it is invalid."""
        if requested is None or self.budget_text is None:
            return requested
        units = amount_format.parse_amount(self.budget_text, requested.currency)
        if units > requested.minor_units:
            maximum = amount_format.format_amount(requested.minor_units, requested.currency)
            raise ValueError(f"You can lower the budget, but not raise it above {maximum} {requested.currency}.")
        if not units:
            raise ValueError("The budget must be more than zero. To allow nothing, choose Deny.")
        return Budget(money.format_amount(units, requested.currency), requested.currency)
