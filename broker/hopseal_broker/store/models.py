"""The schema. Times are Unix seconds. Secrets that users and agents hold are stored as digests."""

from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, Index, Integer, UniqueConstraint, text
from sqlmodel import Field, SQLModel

from hopseal.wire.authorization_details import Budget, Details, parse_budget, parse_stored_details
from hopseal_broker.rules import approvals

# An HKDF input. Changing the text makes stored refresh tokens undecryptable.
REFRESH_TOKEN_PURPOSE = "refresh token of {principal} at {connection}"

_HAS_SUBJECT = text("subject IS NOT NULL")
_SERIAL = BigInteger().with_variant(Integer, "sqlite")  # SQLite autoincrements only an INTEGER column.


class User(SQLModel, table=True):
    __tablename__ = "users"

    principal: str = Field(primary_key=True)
    handle: str = Field(unique=True)  # WebAuthn's user handle: random, so that it does not identify the user.
    name: str | None = None  # From the latest provider sign-in. For display only, never an identifier.
    email: str | None = None  # Likewise, and only if the provider had verified it.
    created_at: int = Field(sa_type=BigInteger)


class Passkey(SQLModel, table=True):
    __tablename__ = "passkeys"

    id: str = Field(primary_key=True)  # The credential ID, in base64url.
    principal: str = Field(foreign_key="users.principal", index=True)
    public_key: str  # COSE, in base64url.
    sign_count: int = Field(sa_type=BigInteger)
    backup_eligible: bool | None = None  # WebAuthn §6.1.3. None until the next use of a passkey from format 1.
    created_at: int = Field(sa_type=BigInteger)
    used_at: int | None = Field(default=None, sa_type=BigInteger)


class Invite(SQLModel, table=True):
    __tablename__ = "invites"

    digest: str = Field(primary_key=True)
    principal: str = Field(foreign_key="users.principal", index=True)
    expires_at: int = Field(sa_type=BigInteger)


class UserSession(SQLModel, table=True):
    __tablename__ = "sign_ins"

    digest: str = Field(primary_key=True)  # Of the cookie.
    principal: str = Field(foreign_key="users.principal", index=True)
    passkey_id: str | None = None
    authenticated_at: int | None = Field(default=None, sa_type=BigInteger)  # At a provider, where that is known.
    created_at: int = Field(sa_type=BigInteger)
    expires_at: int = Field(sa_type=BigInteger)


class Budgeted(SQLModel):
    budget: dict[str, Any] | None = Field(default=None, sa_type=JSON)

    @property
    def parsed_budget(self) -> Budget | None:
        return None if self.budget is None else parse_budget(self.budget)


class Code(Budgeted, table=True):
    """An authorization code, with what the user consented to."""

    __tablename__ = "codes"

    digest: str = Field(primary_key=True)
    principal: str
    starter: str
    redirect_uri: str
    code_challenge: str
    target: str | None
    scope: str
    wants_id_token: bool
    nonce: str | None
    thumbprint: str | None
    signed_in_at: int = Field(sa_type=BigInteger)
    expires_at: int = Field(sa_type=BigInteger)
    chain_id: str | None = None  # Set when the code is consumed.
    request_digest: str | None = Field(default=None, index=True, unique=True)  # Of the request and the principal.
    session_digest: str | None = None  # The session that allowed it.
    encrypted_code: str | None = None  # For a repeated submission by that session. Erased when the code is used.
    keep_until: int = Field(sa_type=BigInteger, index=True)

    @property
    def scopes(self) -> frozenset[str]:
        return frozenset(self.scope.split())


class PushedRequest(SQLModel, table=True):
    """An authorization request that an app has pushed (RFC 9126)."""

    __tablename__ = "pushed_requests"

    digest: str = Field(primary_key=True)
    parameters: str  # Form-encoded.
    session_digest: str | None = None  # The session that decided it.
    expires_at: int = Field(sa_type=BigInteger, index=True)


class Chain(Budgeted, table=True):
    __tablename__ = "chains"
    __table_args__ = (
        Index("ix_chains_principal", "principal", "expires_at"),
        Index("ix_chains_retention", "is_kept", "expires_at"),
    )

    id: str = Field(primary_key=True)
    principal: str
    starter: str
    scope: str
    started_at: int = Field(sa_type=BigInteger)
    vouched_at: int | None = Field(default=None, sa_type=BigInteger)  # The `iat` of the provider's token that began it.
    expires_at: int = Field(sa_type=BigInteger, index=True)
    is_kept: bool = False  # Exempt from retention, because the chain has an approval.

    @property
    def scopes(self) -> frozenset[str]:
        return frozenset(self.scope.split())


class TokenRecord(SQLModel, table=True):
    """A hop or a lease. The token's text is never stored."""

    __tablename__ = "tokens"
    __table_args__ = (Index("ix_tokens_chain", "chain_id", "id"),)

    id: str = Field(primary_key=True)
    chain_id: str
    kind: str
    lineage: str  # The chain's ID, each ancestor's, then its own, space-separated.
    path: str  # Agent IDs, space-separated.
    audience: str | None  # The callee's agent ID. None for a lease.
    scope: str
    issued_at: int = Field(sa_type=BigInteger)
    expires_at: int = Field(sa_type=BigInteger)
    horizon: int = Field(sa_type=BigInteger)  # The expiry of the nearest lease at or above it.

    @property
    def scopes(self) -> frozenset[str]:
        return frozenset(self.scope.split())

    @property
    def path_ids(self) -> list[str]:
        return self.path.split()

    @property
    def lineage_ids(self) -> list[str]:
        return self.lineage.split()


class Revocation(SQLModel, table=True):
    """Revokes everything with the chain, hop or lease `target` in its lineage, or disables the principal `target`."""

    __tablename__ = "revocations"

    target: str = Field(primary_key=True)
    chain_id: str | None = Field(index=True)
    revoked_by: str
    revoked_at: int = Field(sa_type=BigInteger, index=True)


class RevokedHop(SQLModel, table=True):
    """A hop that was revoked directly or through its lineage: one entry of its audience's revocation feed."""

    __tablename__ = "cut_hops"
    __table_args__ = (Index("ix_cut_hops_feed", "audience", "seq"), {"sqlite_autoincrement": True})

    seq: int | None = Field(default=None, primary_key=True, sa_type=_SERIAL)
    hop_id: str = Field(unique=True)
    audience: str
    expires_at: int = Field(sa_type=BigInteger)
    keep_until: int = Field(sa_type=BigInteger, index=True)


class Cutoff(SQLModel, table=True):
    """A provider's token that was issued at or before `at` starts no chain. An empty string is a wildcard."""

    __tablename__ = "cutoffs"

    principal: str = Field(primary_key=True)
    starter: str = Field(primary_key=True)
    at: int = Field(sa_type=BigInteger)


class Approval(SQLModel, table=True):
    __tablename__ = "approvals"
    __table_args__ = (
        UniqueConstraint("chain_id", "asker", "request_key", name="uq_approvals_request_key"),
        Index("ix_approvals_chain", "chain_id", "state", "expires_at", "minor_units"),  # Covers the budget sum.
        Index("ix_approvals_inbox", "principal", "state", "expires_at"),
        Index("ix_approvals_history", "principal", "asked_at", "id", "asker"),  # Also serves the hourly limit.
        Index("ix_approvals_outcome", "state", "expires_at"),
        Index("ix_approvals_asker_redemptions", "asker", "redemption_position"),
    )

    id: str = Field(primary_key=True)
    chain_id: str = Field(foreign_key="chains.id")
    principal: str
    asker: str
    request_key: str | None
    lineage: str = ""  # The union of the lineages of the hops and leases that requested it, space-separated.
    path: str
    details: dict[str, Any] = Field(sa_type=JSON)
    fingerprint: str
    minor_units: int = Field(sa_type=BigInteger)  # A payment's: as requested, then as redeemed. Otherwise 0.
    binding_message: str | None
    wider_scope: str | None = None  # An account's, if its third party does not downscope tokens. The page shows it.
    nonce: str
    state: str = approvals.ApprovalState.PENDING  # As last written. `compute_state` also accounts for expiry.
    asked_at: int = Field(sa_type=BigInteger)
    expires_at: int = Field(sa_type=BigInteger)
    decided_at: int | None = Field(default=None, sa_type=BigInteger, index=True)
    assertion: dict[str, str] | None = Field(default=None, sa_type=JSON)
    redeemed_at: int | None = Field(default=None, sa_type=BigInteger, index=True)
    idempotency_key: str | None = None
    receipt: str | None = None
    # Increases with each committed redemption. It orders the pages of the receipts endpoint.
    redemption_position: int | None = Field(default=None, sa_type=BigInteger, index=True, unique=True)

    @property
    def path_ids(self) -> list[str]:
        return self.path.split()

    @property
    def lineage_ids(self) -> list[str]:
        return self.lineage.split()

    @property
    def wider_scopes(self) -> frozenset[str]:
        return frozenset((self.wider_scope or "").split())

    @property
    def requested_details(self) -> Details:
        return parse_stored_details(self.details)

    def compute_state(self, now: float) -> approvals.ApprovalState:
        return approvals.compute_state(self.state, expires_at=self.expires_at, now=now)

    def build_statement(self) -> dict[str, Any]:
        """Returns the members that the page shows and the passkey signs."""
        return {
            "nonce": self.nonce,
            "approval_id": self.id,
            "sub": self.principal,
            "txn": self.chain_id,
            "path": self.path_ids,
            "details": self.details,
        }


class ApprovalEvent(SQLModel, table=True):
    """An approval's request, decision or redemption, for the audit log. Rows are never updated or deleted."""

    __tablename__ = "approval_events"
    __table_args__ = (Index("ix_approval_events_time", "at", "id"),)

    id: str = Field(primary_key=True)  # Deterministic, so that a restore can merge two copies of a database.
    approval_id: str = Field(foreign_key="approvals.id", index=True)
    event: str
    at: int = Field(sa_type=BigInteger)
    passkey_id: str | None = None  # Set for `approved` only.


class ApprovalSecret(SQLModel, table=True):
    """The encrypted `secrets` member of an approval's redemption response."""

    __tablename__ = "secrets"

    approval_id: str = Field(primary_key=True)
    sealed: str
    keep_until: int = Field(sa_type=BigInteger)


class ConnectionGrant(SQLModel, table=True):
    """A user's OAuth grant at a third party."""

    __tablename__ = "grants"

    principal: str = Field(primary_key=True)
    connection: str = Field(primary_key=True)
    id: str  # New at each consent, so that a refresh of the previous grant cannot update this row.
    sealed: str  # The encrypted refresh token.
    scope: str
    wider_scope: str | None = None  # The latest access token's scope, if it exceeded the requested scope.
    connected_at: int = Field(sa_type=BigInteger)
    busy_until: float = Field(default=0, sa_type=Double)  # The expiry of the refresh lock.
    failure_count: int | None = None  # Consecutive failed refreshes.
    retry_at: float | None = Field(default=None, sa_type=Double)  # No refresh is attempted before this time.

    @property
    def scopes(self) -> frozenset[str]:
        return frozenset(self.scope.split())

    @property
    def wider_scopes(self) -> frozenset[str]:
        return frozenset((self.wider_scope or "").split())

    @property
    def purpose(self) -> str:
        return REFRESH_TOKEN_PURPOSE.format(principal=self.principal, connection=self.connection)


class AuthRequest(SQLModel, table=True):
    """An `auth_req_id`: the requesting agent's handle on an approval. It yields one approval token."""

    __tablename__ = "auth_requests"

    digest: str = Field(primary_key=True)
    approval_id: str = Field(foreign_key="approvals.id")
    wants_id_token: bool
    collected: bool = False
    keep_until: int = Field(sa_type=BigInteger, index=True)


class Device(SQLModel, table=True):
    """A browser's push subscription."""

    __tablename__ = "devices"

    id: str = Field(primary_key=True)
    principal: str = Field(foreign_key="users.principal", index=True)
    label: str
    sealed: str
    created_at: int = Field(sa_type=BigInteger)
    original_id: str | None = None  # `id` before the first renewal, by which the user can always remove the device.


class Push(SQLModel, table=True):
    """A push that has yet to be delivered."""

    __tablename__ = "pushes"

    approval_id: str = Field(primary_key=True)
    destination: str = Field(primary_key=True)  # A device's ID, or the key of an Apprise URL in the config.
    attempts: int = 0
    due_at: float = Field(sa_type=Double, index=True)


class VapidKey(SQLModel, table=True):
    __tablename__ = "vapid_key"

    id: int = Field(primary_key=True)  # Always 1.
    sealed: str


class ReplayRecord(SQLModel, table=True):
    """A proof, assertion or challenge that has been consumed."""

    __tablename__ = "spent"
    __table_args__: ClassVar[dict[str, bool]] = {"sqlite_with_rowid": False}

    key: str = Field(primary_key=True)
    until: int = Field(sa_type=BigInteger)


class SigningKey(SQLModel, table=True):
    __tablename__ = "signing_keys"

    kid: str = Field(primary_key=True)
    jwk: dict[str, str] = Field(sa_type=JSON)
    sealed: str | None  # Erased once a later key signs.
    signs_from: float = Field(sa_type=Double)


class ClockReading(SQLModel, table=True):
    """A worker's latest reading of its clocks."""

    __tablename__ = "clock_readings"

    worker_id: str = Field(primary_key=True)
    wall_time: float = Field(sa_type=Double)
    trusted_time: float = Field(sa_type=Double)


class ReceiptGap(SQLModel, table=True):
    """A chain that may have had a redemption that a rollback lost."""

    __tablename__ = "receipt_gaps"

    chain_id: str = Field(primary_key=True)


class Pin(SQLModel, table=True):
    """An agent's card, as the operator pinned it."""

    __tablename__ = "pins"

    agent_id: str = Field(primary_key=True)
    card: str  # JSON.
    digest: str
    pinned_at: int = Field(sa_type=BigInteger)


class AuditEntry(SQLModel, table=True):
    """An audit event that no other table records, such as a rejected request or an operator's action."""

    __tablename__ = "audit_entries"
    __table_args__ = (Index("ix_audit_entries_event", "event", "id"),)

    id: str = Field(primary_key=True)
    at: int = Field(sa_type=BigInteger)
    event: str
    principal: str | None = None
    agent: str | None = None
    chain_id: str | None = Field(default=None, index=True)
    facts: dict[str, Any] = Field(sa_type=JSON)


class Event(SQLModel, table=True):
    """A change notification for `topic`, which every worker reads."""

    __tablename__ = "events"
    __table_args__ = (
        Index("ix_events_subjects", "topic", "seq", sqlite_where=_HAS_SUBJECT, postgresql_where=_HAS_SUBJECT),
        {"sqlite_autoincrement": True},
    )

    seq: int | None = Field(default=None, primary_key=True, sa_type=_SERIAL)
    topic: str
    subject: str | None = None  # An approval's ID, in the topics of the approval feed.
    at: int = Field(sa_type=BigInteger)


class ServerTimeline(SQLModel, table=True):
    """The PostgreSQL timeline that this database was last served on. It has one row, or none on SQLite."""

    __tablename__ = "server_timeline"

    id: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    timeline: int = Field(sa_type=BigInteger)
    is_synchronous: bool  # Whether the primary had `synchronous_standby_names` set.
    superseded_by: int = Field(sa_type=BigInteger)  # The highest later timeline that a broker came back from, or 0.
