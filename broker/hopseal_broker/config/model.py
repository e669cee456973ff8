"""The schema of hopseal.toml."""

import ipaddress
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SecretStr

from hopseal.wire.jose import KeySet
from hopseal_broker.rules import principals
from hopseal_broker.rules.policy import ClientCredentials, Id, IdentifierUrl, Label, Policy, Table

MISPLACED_KEY_MESSAGE = "this is a top-level key. Move it to the top of the file, above the first table."


def _validate_passkey_host(issuer: str) -> str:
    try:
        ipaddress.ip_address(urlsplit(issuer).hostname or "")
    except ValueError:
        return issuer
    raise ValueError("needs a host name, such as localhost, because passkeys do not work on an IP address")


def _validate_database_url(url: str) -> str:
    if not url.startswith(("sqlite:///", "postgresql://", "postgres://")) or url.endswith((":memory:", "sqlite:///")):
        raise ValueError("must be sqlite:///FILE or postgresql://USER@HOST/DATABASE")
    return url


def _split_list(value: object) -> object:
    """Splits a string from an environment variable at commas and whitespace."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _parse_network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text))
    except ValueError:
        raise ValueError("must be an IP address, or a network such as 10.0.0.0/8") from None


Network = Annotated[str, AfterValidator(_parse_network)]


def _validate_subject_claim(claim: str) -> str:
    """Rejects reassignable claims: the next holder of an email address or username would get the same principal."""
    short_name = claim.lower().replace(":", "/").rpartition("/")[2]  # A custom claim's name is often a URI.
    if "mail" in short_name or short_name.endswith("name") or short_name in ("upn", "login", "phone_number"):
        raise ValueError("must be a permanent ID, such as sub or oid: principals are never matched by email or name")
    if claim in ("iss", "aud", "azp", "client_id", "tid", "hd"):
        raise ValueError("must be unique to each user, such as sub or oid")
    return claim


class Provider(ClientCredentials):
    issuer: IdentifierUrl
    name: Label | None = None
    subject_claim: Annotated[Label, AfterValidator(_validate_subject_claim)] = "sub"
    assume_fresh_sign_in: bool = False
    iat_backdate_seconds: int | None = Field(None, ge=0, le=600)
    client_id: Label | None = None


def _validate_email_template(url: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[^{}]+://[^/?{}]*[/?].*\{email\}.*", url.get_secret_value()):
        raise ValueError("must contain {email} in its path or query, and not before")
    return url


def _validate_contact(contact: str) -> str:
    """RFC 8292 §2.1. Apple's push service also rejects a host that cannot be public."""
    match = re.fullmatch(r"(?:mailto:[\w.+'-]+@|https://)((?:[\w-]+\.)+[a-zA-Z][\w-]+)(?:/[!-~]*)?", contact, re.ASCII)
    if not match or match[1].lower().endswith((".localhost", ".local", ".invalid")):
        raise ValueError("must be a mailto: or https: URI with a public domain, such as mailto:ops@example.com")
    return contact


class Notify(Table):
    """The Web Push contact, and Apprise URLs, which often hold a password."""

    contact: Annotated[str, AfterValidator(_validate_contact)] | None = None
    by_email: tuple[Annotated[SecretStr, AfterValidator(_validate_email_template)], ...] = ()
    people: dict[str, tuple[SecretStr, ...]] = Field(default_factory=dict)

    def list_urls(self, principal: str, email: str | None) -> dict[str, str]:
        """Returns a user's Apprise URLs by config key."""
        user_urls = self.people.get(principal, ())
        urls = {f"notify.people.{principal}.{index}": url.get_secret_value() for index, url in enumerate(user_urls)}
        # Encoding is not enough: Apprise decodes a value, and then splits it into recipients.
        if email and len(email) <= 254 and re.fullmatch(r"\w[\w.+'-]*@[\w-]+(\.[\w-]+)+", email, re.ASCII):
            for index, url in enumerate(self.by_email):
                urls[f"notify.by_email.{index}"] = url.get_secret_value().replace("{email}", quote(email, safe=""))
        return urls

    def find_problems(self, providers: Collection[str]) -> Iterator[str]:
        for position, principal in enumerate(self.people, 1):
            # Report the position instead of the key, which may be a misplaced URL with a password.
            if "|" not in principal or principal.partition("|")[0] not in (principals.LOCAL, *providers):
                forms = " or ".join(f'"{name}|SUBJECT"' for name in (principals.LOCAL, *providers))
                yield f"notify.people: key {position} must be a principal: {forms}."


class Config(Policy):
    issuer: Annotated[IdentifierUrl, AfterValidator(_validate_passkey_host)]
    database: Annotated[str, AfterValidator(_validate_database_url)] = Field("sqlite:///hopseal.db", repr=False)
    synchronous_standby: bool = False
    secret_file: Path = Path("hopseal.secret")
    dpop_nonces: bool = False
    key_rotation_days: int = Field(90, ge=1, le=3650)
    private_hosts: Annotated[frozenset[str], BeforeValidator(_split_list)] = frozenset()
    trusted_proxies: Annotated[tuple[Network, ...], BeforeValidator(_split_list)] = ("127.0.0.1", "::1")
    agent_rate: int = Field(5000, ge=1)
    address_rate: int = Field(200, ge=1)
    keep_alive_seconds: int = Field(75, ge=1, le=86400)
    hop_days: int = Field(30, ge=1, le=36500)
    log_level: Literal["debug", "info", "warning"] = "info"
    providers: dict[Id, Provider] = Field(default_factory=dict)
    notify: Notify = Notify()

    _directory: Path = PrivateAttr()
    _agent_keys: dict[str, KeySet] = PrivateAttr(default_factory=dict)

    @property
    def host(self) -> str:
        return urlsplit(self.issuer).hostname or ""

    @property
    def directory(self) -> Path:
        """The base directory for relative paths."""
        return self._directory

    @property
    def agent_keys(self) -> dict[str, KeySet]:
        return self._agent_keys

    def url(self, path: str) -> str:
        """Returns the public URL of one of the broker's paths. It never depends on a request's Host."""
        return self.issuer.rstrip("/") + path

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        yield from self.notify.find_problems(self.providers)
        for scope, description in self.scopes.items():
            # It would be ignored as a setting, and a database password would be shown as a scope's description.
            if scope in Config.model_fields and ("_" in scope or "://" in description):
                yield f"scopes.{scope}: {MISPLACED_KEY_MESSAGE}"
        yield from self._find_provider_problems()
        yield from self._find_agent_host_and_provider_problems()

    def _find_provider_problems(self) -> Iterator[str]:
        owners = {self.issuer: "the broker"}
        for name, provider in self.providers.items():
            if name in (principals.LOCAL, principals.AGENT):
                yield f"providers.{name}: this name is reserved. Choose another."
            owner = owners.setdefault(provider.issuer, name)
            if owner != name:
                yield f"providers.{name}.issuer: {owner} has the same issuer. A user must have one principal."

    def _find_agent_host_and_provider_problems(self) -> Iterator[str]:
        for agent_id, agent in self.agents.items():
            redirect_uris = [("redirect_uris", uri) for uri in agent.redirect_uris]
            for key, url in [("url", agent.url), *redirect_uris]:
                if url and urlsplit(url).hostname == self.host:
                    yield (
                        f"agents.{agent_id}.{key}: shares the issuer's host name, and so its cookies and passkeys. "
                        "Use another; local agents use 127.0.0.1."
                    )
            for name, audience in agent.starts_from.items():
                key = f"agents.{agent_id}.starts_from.{name}"
                if name not in self.providers:
                    yield f"{key}: there is no such provider. Add [providers.{name}]."
                elif audience == self.providers[name].client_id:
                    yield f"{key}: this is the broker's own client_id. Use the app's audience at the provider."
