"""The `authorization_details` types (RFC 9396): the requests that a user can approve, and a chain's budget."""

import json
import re
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar, Self, get_args

from hopseal.wire import money
from hopseal.wire.constants import AUTH_REQUIRED, USER_CONSENT_REQUIRED
from hopseal.wire.display_text import build_sort_key, normalize_text, reveal_hidden_text, validate_display_text

MAX_BYTES = 4096
MAX_PARAMS = 20
MAX_FIELDS = 10
FIELD_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_WHITESPACE_BY_JSON_ESCAPE = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


@dataclass(frozen=True, slots=True)
class Payee:
    """The recipient of a payment. The user sees both fields.

    Args:
        id: An ASCII identifier of at most 128 characters, such as an IBAN or a merchant ID. Payments match on it.
        name: The display name, of at most 100 characters.

    Raises:
        ValueError: A field is blank, too long, or contains characters that could hide text.
    """

    id: str
    name: str

    def __post_init__(self) -> None:
        validate_display_text(self.id, "payee.id", limit=128)
        validate_display_text(self.name, "payee.name", limit=100)
        # Two IDs that look alike on the page must be the same ID.
        if not self.id.isascii() or self.id != " ".join(self.id.split()):
            raise ValueError("payee.id must be ASCII, with no leading, trailing or doubled spaces")


@dataclass(frozen=True, init=False)
class _Money:
    minor_units: int
    currency: str

    def __init__(self, amount: str | Decimal, currency: str) -> None:
        # Not the "f" format, which would write out every zero of Decimal("1E+999999999").
        minor_units = money.parse_minor_units(str(amount) if isinstance(amount, Decimal) else amount, currency)
        vars(self).update(minor_units=minor_units, currency=currency)

    @property
    def amount(self) -> str:
        return money.format_amount(self.minor_units, self.currency)


@dataclass(frozen=True, init=False)
class Budget(_Money):
    """The maximum total of a chain's payments, set when the chain starts. Each payment still needs an approval.

    Args:
        amount: A positive decimal string or Decimal. It is never rounded.
        currency: An ISO 4217 code, such as "EUR".

    Raises:
        ValueError: `currency` is unknown, or `amount` is not a positive whole number of its minor units.
    """

    type: ClassVar[str] = "budget"

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**_validate_members(fields, cls.type, {"amount", "currency"}))

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, "amount": self.amount, "currency": self.currency}


@dataclass(frozen=True, init=False)
class Payment(_Money):
    """A payment for the user to approve.

    Args:
        amount: A positive decimal string or Decimal. It is never rounded.
        currency: An ISO 4217 code, such as "EUR".
        payee: A Payee, or a mapping with `id` and `name`.
        description: One line of at most 300 characters, which the user sees.
        up_to: If true, the approval covers any amount up to `amount`.

    Raises:
        ValueError: An argument is invalid. The message names it.
    """

    type: ClassVar[str] = "payment"
    state: ClassVar[str] = USER_CONSENT_REQUIRED

    payee: Payee
    description: str | None
    up_to: bool

    def __init__(
        self,
        amount: str | Decimal,
        currency: str,
        payee: Payee | Mapping[str, str],
        description: str | None = None,
        *,
        up_to: bool = False,
    ) -> None:
        super().__init__(amount, currency)
        if not isinstance(up_to, bool):
            raise ValueError("up_to must be true or false")
        if not isinstance(payee, Payee):
            payee = Payee(**_validate_members(payee, "payee", {"id", "name"}))
        if description is not None:
            validate_display_text(description, "description", limit=300)
        vars(self).update(payee=payee, description=description, up_to=up_to)

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**_validate_members(fields, cls.type, {"amount", "currency", "payee"}, {"description", "up_to"}))

    def to_wire(self) -> dict[str, Any]:
        payee = {"id": self.payee.id, "name": self.payee.name}
        wire: dict[str, Any] = {"type": self.type, "amount": self.amount, "currency": self.currency, "payee": payee}
        if self.description:
            wire["description"] = self.description
        if self.up_to:
            wire["up_to"] = True
        return wire

    def with_exact_amount(self, amount: str | Decimal) -> Payment:
        return Payment(amount, self.currency, self.payee, self.description)


@dataclass(frozen=True)
class Action:
    """An operation other than a payment for the user to approve, such as a deletion or a message to send.

    Args:
        name: One line of at most 100 characters.
        params: At most 20 strings, which the user sees. A value may have several lines and 3000 characters.

    Raises:
        ValueError: An argument is blank, too long, or contains characters that could hide text.
    """

    type: ClassVar[str] = "action"
    state: ClassVar[str] = USER_CONSENT_REQUIRED

    name: str
    params: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_display_text(self.name, "name", limit=100)
        if not isinstance(self.params, Mapping) or len(self.params) > MAX_PARAMS:
            raise ValueError(f"params must be an object of at most {MAX_PARAMS} strings")
        for name, value in self.params.items():
            validate_display_text(name, "a name in params", limit=64)
            if value != "":
                validate_display_text(value, "a value in params", limit=3000, multiline=True)
        if len({build_sort_key(name) for name in self.params}) != len(self.params):
            raise ValueError("two names in params differ only in invisible characters")
        # An immutable copy, so that the redeemed params equal the requested ones.
        vars(self)["params"] = frozendict(self.params)

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**_validate_members(fields, cls.type, {"name"}, {"params"}))

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, "name": self.name, "params": dict(self.params)}


@dataclass(frozen=True)
class StepUp:
    """A scope that the hop lacks. Its approval satisfies one `require` at the requesting agent, and widens no token."""

    type: ClassVar[str] = "scope"
    state: ClassVar[str] = AUTH_REQUIRED

    scope: str

    def __post_init__(self) -> None:
        vars(self)["scope"] = " ".join(sorted(set(validate_display_text(self.scope, "scope", limit=1000).split())))

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**_validate_members(fields, cls.type, {"scope"}))

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, "scope": self.scope}


@dataclass(frozen=True)
class PrivateInput:
    """Values that the user enters at the broker, for the requesting agent only. `fields` maps names to labels."""

    type: ClassVar[str] = "private_input"
    state: ClassVar[str] = USER_CONSENT_REQUIRED

    fields: Mapping[str, str]

    def __post_init__(self) -> None:
        if not 0 < len(self.fields) <= MAX_FIELDS:
            raise ValueError(f"fields must name 1 to {MAX_FIELDS} fields")
        for name, label in self.fields.items():
            if not isinstance(name, str) or not FIELD_NAME.fullmatch(name):
                raise ValueError("a field's name must be 1 to 64 letters, digits, dashes or underscores")
            validate_display_text(label, "label", limit=100)
            normalized_text = f"{normalize_text(name)} {normalize_text(label)}"
            if re.search("passw(or)?d|passphrase|(?<!boarding)passcode", normalized_text):
                raise ValueError("no agent may ask for a password")

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        wire_fields = _validate_members(fields, cls.type, {"fields"})["fields"]
        if not isinstance(wire_fields, list):
            wire_fields = []  # The constructor rejects an empty mapping.
        entries = [_validate_members(entry, "a field", {"name", "label"}) for entry in wire_fields]
        labels = {entry["name"]: entry["label"] for entry in entries if isinstance(entry["name"], str)}
        if len(labels) != len(entries):
            raise ValueError("each field needs a name of its own")
        return cls(labels)

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, "fields": [{"name": name, "label": label} for name, label in self.fields.items()]}


@dataclass(frozen=True)
class Account:
    """Access to the user's account at a third party, through a connection in the broker's config."""

    type: ClassVar[str] = "account"
    state: ClassVar[str] = AUTH_REQUIRED

    connection: str
    scope: str

    def __post_init__(self) -> None:
        vars(self)["scope"] = StepUp(self.scope).scope
        validate_display_text(self.connection, "connection", limit=64)

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**_validate_members(fields, cls.type, {"connection", "scope"}))

    def to_wire(self) -> dict[str, Any]:
        return {"type": self.type, "connection": self.connection, "scope": self.scope}


Details = Payment | Action | StepUp | PrivateInput | Account
TYPES: Mapping[str, type[Details]] = {details_class.type: details_class for details_class in get_args(Details)}


def parse_details(wire: object) -> Details:
    """Parse one element of `authorization_details`. Raise ValueError if it is invalid."""
    details = TYPES[_get_type_name(wire, TYPES)].from_wire(_remove_type_member(wire))
    # A receipt contains the details twice, and must not exceed jose.MAX_TOKEN_LENGTH.
    if len(json.dumps(details.to_wire(), ensure_ascii=False).encode()) > MAX_BYTES:
        raise ValueError(f"the details must fit {MAX_BYTES} bytes of JSON")
    return details


def parse_stored_details(wire: object) -> Details:
    """Parse the details of a stored approval or a receipt, whose text may have passed only format 1's validation."""
    return parse_details(_reveal_strings(wire))


def _reveal_strings(value: object) -> object:
    match value:
        case str():
            return reveal_hidden_text(value)
        case list():
            return [_reveal_strings(item) for item in value]
        case dict():
            return {_reveal_strings(name): _reveal_strings(item) for name, item in value.items()}
    return value


def parse_budget(wire: object) -> Budget:
    _get_type_name(wire, [Budget.type])
    return Budget.from_wire(_remove_type_member(wire))


def build_match_key(details: Details) -> str:
    """Return a key that is equal for equivalent requests. It ignores a payment's `description` and `payee.name`.

    Digests of the result are stored, so it must never change for details that a release has accepted.
    """
    if isinstance(details, Payment):
        return json.dumps([details.minor_units, details.currency, details.payee.id], ensure_ascii=False)
    if not isinstance(details, Action):
        return json.dumps(details.to_wire(), sort_keys=True, ensure_ascii=False)
    # A denial matches on `normalize_text` of this key. That function can undo neither the reordering of params by an
    # invisible character in a name, nor the JSON escaping of line breaks and tabs, so both are handled here.
    params = {name: details.params[name] for name in sorted(details.params, key=build_sort_key)}
    text = json.dumps({"name": details.name, "params": params, "type": details.type}, ensure_ascii=False)
    return re.sub(r"\\.", lambda escape: _WHITESPACE_BY_JSON_ESCAPE.get(escape[0], escape[0]), text)


def _get_type_name(wire: object, types: Collection[str]) -> str:
    name = wire.get("type") if isinstance(wire, dict) else None
    if not isinstance(name, str) or name not in types:
        raise ValueError(f"the details must be an object whose type is one of: {', '.join(types)}")
    return name


def _remove_type_member(wire: Any) -> dict[str, Any]:
    return {name: value for name, value in wire.items() if name != "type"}


def _validate_members(
    wire: object, name: str, required: Set[str], optional: Set[str] = frozenset()
) -> Mapping[str, Any]:
    if not isinstance(wire, Mapping):
        raise ValueError(f"{name} must be an object with {', '.join(sorted(required))}")
    if missing := required - wire.keys():
        raise ValueError(f"{name} lacks {', '.join(sorted(missing))}")
    # RFC 9396 §5: an unknown field might be a limit that the sender relies on.
    if unknown := wire.keys() - required - optional:
        raise ValueError(f"{name} has the unknown field {str(min(unknown))[:40]!a}")
    return wire
