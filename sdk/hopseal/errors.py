"""The SDK's exceptions. No message contains a token or a key."""

from collections.abc import Iterable, Mapping
from typing import Any

from hopseal.wire.tokens import Receipt


class HopsealError(Exception):
    """The base class of the SDK's exceptions.

    Attributes:
        receipts: For an error from a delegation, the receipts of the redemptions below it.
        is_outcome_known: False if `receipts` may be incomplete, as when the broker could not be reached.
    """

    receipts: tuple[Receipt, ...] = ()
    is_outcome_known = True

    def __str__(self) -> str:
        sentences = [super().__str__()]
        if self.receipts:
            approval_ids = ", ".join(receipt.id for receipt in self.receipts)
            sentences.append(f"Redeemed before this error: approval {approval_ids}.")
        if not self.is_outcome_known:
            sentences.append("The outcome is unknown: more may have been paid. End the chain, and list its receipts.")
        return " ".join(sentences)


class BrokerError(HopsealError):
    """The broker rejected a request.

    Attributes:
        code: The OAuth error code.
        answer: The complete error response.
    """

    def __init__(self, response: Mapping[str, Any]) -> None:
        self.code = str(response["error"])
        self.answer = response
        super().__init__(f"The broker answered {self.code}: {response.get('error_description', 'no description')}")


class BrokerUnavailable(HopsealError):
    """The broker sent no usable response. The request may or may not have taken effect.

    Attributes:
        retry_after: The seconds to wait, from the broker's Retry-After header, or 0.
    """

    def __init__(self, message: str, *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NoCaller(HopsealError):
    """There is no current caller: the code is not running in an authenticated request, or that has ended."""


class MissingScope(HopsealError):
    """The hop lacks a required scope.

    Attributes:
        scopes: The missing scopes, sorted.
    """

    def __init__(self, scopes: Iterable[str]) -> None:
        self.scopes = sorted(scopes)
        super().__init__(f"The chain lacks the scope {' '.join(self.scopes)}.")


class NotApproved(HopsealError):
    """An approval, requested by this agent or by a callee, ended without a redemption.

    Attributes:
        reason: One of the keys of `REASONS`.
    """

    REASONS: Mapping[str, str] = {
        "denied": "The user denied the request.",
        "expired": "The approval expired.",
        "cancelled": "The approval was cancelled, or its chain was revoked.",
        "over_budget": "The payment is over what is left of the chain's budget, or in another currency.",
        "too_many_pending": "The agent has too many approvals pending in this chain.",
        "too_many_asks": "The agent has asked this user too often in the last hour.",
    }

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(self.REASONS[reason])


class AlreadyRedeemed(HopsealError):
    """The approval was redeemed earlier.

    Attributes:
        receipt: The receipt of that redemption.
    """

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt
        super().__init__(f"Approval {receipt.id} has been redeemed already.")


class DelegationFailed(HopsealError):
    """The callee could not be reached, rejected the message, or ended its task without completing it."""
