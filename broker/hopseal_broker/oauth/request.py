"""The immutable request that a handler receives after client authentication."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, cast

from sqlalchemy import Connection
from starlette.requests import Request

from hopseal_broker.broker import Broker
from hopseal_broker.oauth.unit_of_work import UnitOfWork
from hopseal_broker.rules.downscoping import Token
from hopseal_broker.rules.parameters import DeclaredForm

ResponseBody = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentRequest:
    """A request from an authenticated agent. Handlers write to the database only through its methods.

    A copy made with `dataclasses.replace`, for example with a later `now`, shares the original's unit of work.
    """

    broker: Broker
    http: Request
    form: DeclaredForm
    now: float
    agent_id: str
    thumbprint: str  # Of the DPoP proof's key. Empty if no proof was verified.
    allow_disabled_client: bool
    unit_of_work: UnitOfWork

    async def consume_credentials(self) -> None:
        """Consumes the client assertion and the DPoP proof. Raises `OAuthError` if either is a replay."""
        await self.unit_of_work.consume_credentials(allow_disabled_client=self.allow_disabled_client)

    async def record_token(self, token: Token, *, source: Token) -> None:
        """Consumes the credentials, checks that `source` is not revoked and records `token`, in one commit."""
        await self.unit_of_work.commit(allow_disabled_client=self.allow_disabled_client, token=token, source=source)

    async def write[**P, T](
        self, transaction_function: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs `transaction_function` after consuming the credentials, so that a replayed request changes nothing."""
        result = await self.unit_of_work.commit(
            allow_disabled_client=self.allow_disabled_client,
            transaction_function=lambda connection: transaction_function(connection, *args, **kwargs),
        )
        return cast(T, result)
