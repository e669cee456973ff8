"""The `account` approval type: an access token for the user's account at a third party."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import override

from sqlalchemy import Connection

from hopseal.wire.authorization_details import Account
from hopseal_broker.approvals.handler import ApprovalHandler, TransactionRunner
from hopseal_broker.errors import InvalidAuthorizationDetails
from hopseal_broker.rules.approvals import build_nonce
from hopseal_broker.rules.policy import Policy
from hopseal_broker.store.models import Approval
from hopseal_broker.store.users import connection_grants
lazy from hopseal_broker.approvals import account_tokens
lazy from hopseal_broker.broker import Broker


class AccountHandler(ApprovalHandler[Account]):
    details_class = Account

    @classmethod
    @override
    def build_sample(cls, policy: Policy, asker: str) -> Account:
        for connection_name, scopes in policy.agents[asker].may_use.items():
            if scopes:
                return Account(connection_name, min(scopes))
        return Account("any", "any")

    @override
    def validate_request(self, policy: Policy, asker: str) -> None:
        allowed_scopes = policy.agents[asker].may_use.get(self.details.connection, frozenset())
        if not allowed_scopes.issuperset(self.details.scope.split()):
            raise InvalidAuthorizationDetails(f"The requested connection or scope is not in agents.{asker}.may_use.")

    @override
    def prepare_approval(self, connection: Connection, approval: Approval) -> None:
        grant = connection_grants.find_covering_grant(connection, approval.principal, self.details)
        if grant is not None and grant.wider_scope != self.details.scope:
            approval.wider_scope = grant.wider_scope
            approval.nonce = build_nonce(approval.nonce, approval.binding_message, approval.wider_scope)

    @override
    async def get_page_context(self, broker: Broker, approval: Approval, *, now: float) -> dict[str, object]:
        connect_reason = await broker.store.read(connection_grants.get_connect_reason, approval.principal, self.details)
        return {"connect_reason": connect_reason}

    @asynccontextmanager
    @override
    async def release_secrets(
        self, broker: Broker, approval: Approval, runner: TransactionRunner
    ) -> AsyncIterator[str | None]:
        # A replayed request must be rejected before it can cause a token refresh at the third party.
        await runner.consume_credentials()
        async with account_tokens.acquire_encrypted_token(broker, approval, self.details) as ciphertext:
            yield ciphertext
