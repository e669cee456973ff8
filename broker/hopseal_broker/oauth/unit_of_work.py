"""Commits a request's single-use credentials together with its first write."""

from typing import Any

from hopseal_broker.broker import Broker
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.store.engine.group_commit import TransactionFunction
from hopseal_broker.store.oauth.tokens import CommitEntry, SingleUseCredential


class UnitOfWork:
    """Holds the client assertion and the DPoP proof of one request until a commit consumes them."""

    __slots__ = ("_agent_id", "_broker", "_pending_credentials")

    def __init__(self, broker: Broker, agent_id: str, assertion: SingleUseCredential) -> None:
        self._broker = broker
        self._agent_id = agent_id
        self._pending_credentials = [assertion]

    def add_credential(self, credential: SingleUseCredential) -> None:
        self._pending_credentials.append(credential)

    def discard_credentials(self) -> None:
        """Drops the pending credentials without consuming them, so that the client can send them again."""
        self._pending_credentials.clear()

    async def consume_credentials(self, *, allow_disabled_client: bool = False) -> None:
        if self._pending_credentials:
            await self.commit(allow_disabled_client=allow_disabled_client)

    async def commit(
        self,
        *,
        allow_disabled_client: bool,
        token: Token | None = None,
        source: Token | None = None,
        transaction_function: TransactionFunction | None = None,
    ) -> Any:
        """Consumes the pending credentials, records `token`, and returns the result of `transaction_function`."""
        checked_agent_id = None if allow_disabled_client else self._agent_id
        entry = CommitEntry(self._pending_credentials, token, source, checked_agent_id)
        self._pending_credentials = []
        async with self._broker.limits.get_write_limiter(self._agent_id):
            return await self._broker.store.record(entry, transaction_function)
