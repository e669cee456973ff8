"""Fetches a callee's card and verifies it against the keys and the pin in the broker's directory."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import httpx
from a2a.client.card_resolver import parse_agent_card
from a2a.types import AgentCard, AgentInterface
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from google.protobuf.json_format import ParseDict

from hopseal.a2a.client import card_diff
from hopseal.a2a.compatibility import is_legacy_version
from hopseal.a2a.protocol import card_signatures
from hopseal.a2a.protocol.constants import BINDINGS
from hopseal.client.agent import Agent
from hopseal.client.dpop_auth import HopAuth
from hopseal.errors import DelegationFailed
from hopseal.http.responses import fetch_json
from hopseal.wire import urls
from hopseal.wire.jose import KeySet, PublicKey

DIRECTORY_CACHE_SECONDS = 10  # Bounds how long a key that the operator has removed is still accepted.
CARD_CACHE_SECONDS = 10
MAX_LISTED_FIELDS = 8


class DirectoryEntry:
    """The directory's response for one callee, with the last card that was verified against it."""

    def __init__(self, response: dict[str, Any]) -> None:
        self.url = response["url"]
        self.pinned_card = response.get("pin")
        self.pin_digest = response.get("card_pin")
        self.keys = KeySet(map(PublicKey, response["keys"])) if response["signed_card"] else None
        self.fetched_at = time.time()
        self.card_json = ""
        self.card_fetched_at = 0.0
        self._serialized_card = b""

    def verify_card(self, card_json: str, fetched_at: float) -> AgentCard:
        """Return a new copy on each call, so that one delegation cannot modify the card of another."""
        if card_json != self.card_json:
            self._serialized_card = read_card(card_json, self.url, self.keys, self.pinned_card).SerializeToString()
        self.card_json = card_json
        self.card_fetched_at = fetched_at
        return AgentCard.FromString(self._serialized_card)


_entries_by_agent: WeakKeyDictionary[Agent, dict[str, DirectoryEntry]] = WeakKeyDictionary()


async def check_with_entry[T](auth: HopAuth, check: Callable[[DirectoryEntry], T]) -> T:
    """Run `check` on the callee's entry. If it fails on a cached entry, whose keys may be stale, refetch and retry."""
    entries = _entries_by_agent.setdefault(auth.agent, {})
    entry = entries.get(auth.url)
    if entry and entry.pin_digest == auth.card_pin and time.time() - entry.fetched_at < DIRECTORY_CACHE_SECONDS:
        with contextlib.suppress(DelegationFailed):
            return check(entry)
    entry = DirectoryEntry(await auth.agent._broker.post("directory_endpoint", {"resource": auth.url}))
    entries[auth.url] = entry
    return check(entry)


async def resolve_card(auth: HopAuth, http: httpx.AsyncClient) -> AgentCard:
    """Return the callee's verified card. A pinned card is always fetched, so that a change fails the next call."""
    cached_entry = _get_cached_entry(auth)
    if cached_entry and not auth.card_pin and time.time() - cached_entry.card_fetched_at < CARD_CACHE_SECONDS:
        card_json = cached_entry.card_json
        fetched_at = cached_entry.card_fetched_at
    else:
        card_json = await fetch_card(http, auth.url)
        fetched_at = time.time()
    return await check_with_entry(auth, lambda entry: entry.verify_card(card_json, fetched_at))


def evict_card(auth: HopAuth) -> None:
    if entry := _get_cached_entry(auth):
        entry.card_fetched_at = 0


async def fetch_card(http: httpx.AsyncClient, url: str) -> str:
    return json.dumps(await fetch_json(http, url.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH))


def read_card(document: str, url: str, keys: KeySet | None, pin: dict[str, Any] | None) -> AgentCard:
    """Parse and verify `document`, and return only the fields that its signature covers.

    `keys` is None for an agent with `unsigned_card`. Raises DelegationFailed if the card is malformed, has no allowed
    interface, is not signed by one of `keys`, or differs from `pin`.
    """
    try:
        served_card = parse_agent_card(json.loads(document))
        trusted_card = served_card if keys is None else card_signatures.extract_signed_card(json.loads(document), keys)
        content = card_signatures.build_signed_content(served_card if trusted_card is None else trusted_card)
        card = ParseDict(content, AgentCard())
    except Exception:  # A callee can send anything, and protobuf raises many types for it.
        raise DelegationFailed(f"The card of {url} is not a well-formed agent card.") from None
    filter_allowed_interfaces(card, url)
    if trusted_card is None:
        hint = "Check its HOPSEAL_KEY_FILE. If it does not use hopseal.a2a, set its unsigned_card in the config"
        raise DelegationFailed(f"The card of {url} is not signed with that agent's registered key. {hint}.")
    if pin is not None:
        _check_pin(pin, content, url)
    return card


def filter_allowed_interfaces(card: AgentCard, url: str) -> AgentCard:
    """Return a card with only the capabilities and the preferred interfaces that may receive a token for `url`."""
    allowed = [
        interface
        for interface in card.supported_interfaces
        if interface.protocol_binding in BINDINGS and urls.is_within(interface.url, url)
    ]
    if not allowed:
        raise DelegationFailed(f"The card of {url} has no JSON-RPC or HTTP+JSON interface at or below that URL.")
    # A2A 0.3 cannot carry every field of a part, and carries fewest over HTTP+JSON.
    current = [interface for interface in allowed if _has_current_version(interface)]
    jsonrpc = [interface for interface in allowed if interface.protocol_binding == "JSONRPC"]
    return AgentCard(supported_interfaces=current or jsonrpc or allowed, capabilities=card.capabilities)


def requires_v0_3(card: AgentCard, url: str) -> bool:
    """Whether a delegation to `url` uses A2A 0.3."""
    interfaces = filter_allowed_interfaces(card, url).supported_interfaces
    return any(is_legacy_version(interface.protocol_version) for interface in interfaces)


def _get_cached_entry(auth: HopAuth) -> DirectoryEntry | None:
    return _entries_by_agent.get(auth.agent, {}).get(auth.url)


def _has_current_version(interface: AgentInterface) -> bool:
    return bool(interface.protocol_version) and not is_legacy_version(interface.protocol_version)


def _check_pin(pin: dict[str, Any], content: dict[str, Any], url: str) -> None:
    changed_fields = card_diff.list_changed_fields(pin, content)
    if not changed_fields:
        return
    field_list = ", ".join(changed_fields[:MAX_LISTED_FIELDS])
    if len(changed_fields) > MAX_LISTED_FIELDS:
        field_list += " and more"
    raise DelegationFailed(f"The card of {url} differs from its pin in {field_list}. See `hopseal agent pin`.")
