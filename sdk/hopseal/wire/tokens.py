"""The broker's JWTs that agents read: hops, notices and receipts.

Each `from_claims` takes claims whose signature, `typ` and `iss` have been checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from hopseal.wire.authorization_details import Details, Payee, Payment, parse_stored_details
from hopseal.wire.jose import Claims, InvalidToken, get_text_claim, get_time_claim, require_current


def build_act_claim(actors: Sequence[str]) -> dict[str, Any]:
    """RFC 8693 §4.1: the latest actor is outermost."""
    *earlier_actors, latest_actor = actors
    return {"sub": latest_actor, "act": build_act_claim(earlier_actors)} if earlier_actors else {"sub": latest_actor}


def get_actors(claims: Claims) -> tuple[str, ...]:
    act = claims.get("act")
    if not isinstance(act, dict):
        return ()
    return (*get_actors(act), get_text_claim(act, "sub"))


@dataclass(frozen=True, slots=True)
class Hop:
    """One token in a chain, as an RFC 9068 access token."""

    typ: ClassVar[str] = "at+jwt"

    id: str
    principal: str
    audience: str
    actors: tuple[str, ...]  # From the originating client to the holder.
    chain_id: str
    chain_expires_at: int
    scopes: frozenset[str]
    thumbprint: str | None  # None only for an audience that accepts Bearer tokens.
    issued_at: int
    expires_at: int

    def to_claims(self) -> dict[str, Any]:
        return {
            "sub": self.principal,
            "aud": self.audience,
            "client_id": self.actors[-1],
            "act": build_act_claim(self.actors),
            "txn": self.chain_id,
            "txn_exp": self.chain_expires_at,
            "scope": " ".join(sorted(self.scopes)),
            **({"cnf": {"jkt": self.thumbprint}} if self.thumbprint else {}),
            "jti": self.id,
            "iat": self.issued_at,
            "exp": self.expires_at,
        }

    @classmethod
    def from_claims(cls, claims: Claims, *, audience: str | None, now: float) -> Self:
        if audience is None or claims.get("aud") != audience:
            raise InvalidToken(
                f"is addressed to another agent: {claims.get('aud')}, not {audience}. "
                "An agent's HOPSEAL_AGENT_URL must be its url in the broker's config, exactly"
            )
        actors = get_actors(claims)
        confirmation = claims.get("cnf", {})
        scope = claims.get("scope")
        if not actors or not isinstance(confirmation, dict) or not isinstance(scope, str):
            raise InvalidToken("needs act and scope")
        return cls(
            id=get_text_claim(claims, "jti"),
            principal=get_text_claim(claims, "sub", limit=512),
            audience=audience,
            actors=actors,
            chain_id=get_text_claim(claims, "txn"),
            chain_expires_at=get_time_claim(claims, "txn_exp"),
            scopes=frozenset(scope.split()),
            thumbprint=get_text_claim(confirmation, "jkt") if confirmation else None,
            issued_at=get_time_claim(claims, "iat"),
            expires_at=require_current(claims, now=now),
        )


@dataclass(frozen=True, slots=True)
class Notice:
    """The broker's signed statement that an approval is pending. It grants no access.

    Attributes:
        chain_id: The chain in which the approval was requested.
        approval_id: The approval's ID, which its receipt will also have.
        state: USER_CONSENT_REQUIRED or AUTH_REQUIRED.
        asker: The ID of the agent that requested the approval.
        url: The broker's page on which the user decides.
        expires_at: When the approval expires, in seconds since the Unix epoch.
        jwt: The signed notice.
    """

    typ: ClassVar[str] = "notice+jwt"

    chain_id: str
    approval_id: str
    state: str
    asker: str
    url: str
    expires_at: int
    jwt: str = field(default="", repr=False, compare=False)

    def to_claims(self) -> dict[str, Any]:
        return {
            "txn": self.chain_id,
            "approval_id": self.approval_id,
            "state": self.state,
            "asker": self.asker,
            "url": self.url,
            "exp": self.expires_at,
        }

    @classmethod
    def from_claims(cls, claims: Claims, *, jwt: str, chain_id: str, now: float) -> Self:
        if claims.get("txn") != chain_id:
            raise InvalidToken("belongs to another chain")
        return cls(
            chain_id=chain_id,
            approval_id=get_text_claim(claims, "approval_id"),
            state=get_text_claim(claims, "state"),
            asker=get_text_claim(claims, "asker"),
            url=get_text_claim(claims, "url", limit=2048),
            expires_at=require_current(claims, now=now),
            jwt=jwt,
        )


@dataclass(frozen=True, slots=True)
class Receipt:
    """The broker's signed record of a redemption. It grants no access.

    For a payment, `amount`, `currency` and `payee` are also available. For other types they raise AttributeError.

    Attributes:
        id: The approval's ID, which is a safe idempotency key for the charge.
        principal: The user who approved.
        chain_id: The chain in which the approval was redeemed.
        path: The agent IDs, from the originating client to the agent that redeemed.
        details: The details as redeemed. For an `up_to` payment, they have the exact amount.
        redeemed_at: The time of the redemption, in seconds since the Unix epoch.
        jwt: The signed receipt.
    """

    typ: ClassVar[str] = "receipt+jwt"

    id: str
    principal: str
    chain_id: str
    path: tuple[str, ...]
    details: Details
    redeemed_at: int
    jwt: str = field(repr=False, compare=False)

    @classmethod
    def from_claims(cls, claims: Claims, *, jwt: str) -> Self:
        return cls(
            id=get_text_claim(claims, "approval_id"),
            principal=get_text_claim(claims, "sub", limit=512),
            chain_id=get_text_claim(claims, "txn"),
            path=tuple(claims["path"]),
            details=parse_stored_details(claims["redeemed"]),
            redeemed_at=get_time_claim(claims, "iat"),
            jwt=jwt,
        )

    @property
    def amount(self) -> str:
        return self._payment.amount

    @property
    def currency(self) -> str:
        return self._payment.currency

    @property
    def payee(self) -> Payee:
        return self._payment.payee

    @property
    def _payment(self) -> Payment:
        if not isinstance(self.details, Payment):
            raise AttributeError(f"This receipt has no payment: its type is {self.details.type}. See its details.")
        return self.details
