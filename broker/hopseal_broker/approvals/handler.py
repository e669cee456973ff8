"""The base class for the behaviour that differs between approval types."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Concatenate, Protocol

from sqlalchemy import Connection

from hopseal.wire.authorization_details import Budget, Details
from hopseal_broker.errors import InvalidAuthorizationDetails
from hopseal_broker.rules.downscoping import Scopes
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.policy import Policy
from hopseal_broker.store.models import Approval
lazy from hopseal_broker.broker import Broker  # Offline commands use handlers, and must not load the server.


class TransactionRunner(Protocol):
    """The write access of an agent's request. Its first commit consumes the client assertion and the DPoP proof."""

    async def consume_credentials(self) -> None: ...

    async def write[**P, T](
        self, function: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...


class ApprovalHandler[D: Details](ABC):
    """The broker's behaviour for one `authorization_details` object.

    A subclass sets `details_class` and implements `build_sample`. The other methods default to an approval that
    must be redeemed exactly as requested, reserves no budget and releases no secret.
    """

    details_class: type[D]

    def __init__(self, details: D) -> None:
        self.details = details

    @classmethod
    @abstractmethod
    def build_sample(cls, policy: Policy, asker: str) -> D:
        """Returns details that `policy` allows `asker` to request, if it allows any. Used by `hopseal explain`."""

    def validate_request(self, policy: Policy, asker: str) -> None:
        """Raises OAuthError if `policy` forbids these details. It runs again before approval and redemption."""
        return

    def get_denial_details(self, source_scopes: Scopes) -> Details:
        """Returns the details that a denial blocks for the rest of the chain."""
        return self.details

    def get_minor_units(self) -> int:
        """Returns the amount that the approval reserves from its chain's budget."""
        return 0

    def check_budget(self, budget: Budget, *, committed_units: int) -> None:
        """Raises OAuthError if the request exceeds `budget`, of which `committed_units` are redeemed or reserved."""
        return

    def prepare_approval(self, connection: Connection, approval: Approval) -> None:
        """Sets type-specific columns of the new `approval`, in the transaction that inserts it."""
        return

    async def get_page_context(self, broker: Broker, approval: Approval, *, now: float) -> dict[str, object]:
        """Returns the extra template variables of a pending approval's page."""
        return {}

    def collect_user_input(self, form: Form) -> dict[str, str] | None:
        """Returns the values from the approval form that the redemption releases as `secrets`."""
        return None

    def validate_redemption(self, actual: D) -> D:
        """Returns the details that the receipt records. Raises OAuthError unless the approval covers `actual`."""
        if actual != self.details:
            raise build_details_mismatch_error()
        return self.details

    @asynccontextmanager
    async def release_secrets(
        self, broker: Broker, approval: Approval, runner: TransactionRunner
    ) -> AsyncIterator[str | None]:
        """Yields the ciphertext of secrets that are obtained at redemption. The redemption commits inside the block."""
        yield None

    def get_redeemed_details(self, approval: Approval) -> D:
        """Returns the details to display for the redeemed `approval`."""
        return self.details

    def format_summary(self) -> str:
        """Returns one printable line for the CLI. It contains the agent's text, so notifications must not use it."""
        members = self.details.to_wire()
        type_name = members.pop("type")
        text = json.dumps(members, ensure_ascii=False)
        if not text.isprintable():
            text = json.dumps(members)
        return f"{type_name} {text}"


def build_details_mismatch_error() -> InvalidAuthorizationDetails:
    return InvalidAuthorizationDetails("The details are not what was approved. Nothing was spent.")
