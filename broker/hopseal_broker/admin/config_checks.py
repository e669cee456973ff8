"""Checks of the files, URLs and providers that a config names. None of them opens the database."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from hopseal.http.client_factory import create_client
from hopseal.http.responses import FetchError
from hopseal_broker.config import Config, ConfigError, parse, read_config_text
from hopseal_broker.errors import OperatorError
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.notifications import apprise_channel
from hopseal_broker.store.engine.database_url import get_sqlite_path
from hopseal_broker.upstream import OidcProvider


def check_config_file(config_file: Path, *, check_providers: bool) -> Config:
    """Returns the config, or raises ConfigError with every problem. `check_providers` fetches provider metadata."""
    config = parse(read_config_text(config_file), config_file, also=find_config_problems)
    if check_providers:
        problems = asyncio.run(_find_provider_problems(config))
        if problems:
            raise ConfigError(config_file, problems)
    return config


def find_config_problems(config: Config) -> Iterator[str]:
    try:
        Vault(config.directory / config.secret_file)
    except (OperatorError, OSError) as error:
        yield f"secret_file: {error}"
    try:
        sqlite_path = get_sqlite_path(config.database, config.directory)
    except OperatorError as error:
        yield f"database: {error}"
    else:
        if sqlite_path and not os.access(sqlite_path.parent, os.W_OK):
            yield f"database: {sqlite_path.parent} is missing or not writable. Create it, or use another directory."
    yield from apprise_channel.find_url_problems(config.notify)


async def _find_provider_problems(config: Config) -> list[str]:
    """The broker starts without its providers, so a wrong issuer would otherwise fail at the first sign-in."""
    problems = []
    async with create_client() as http:
        for name, settings in config.providers.items():
            try:
                await OidcProvider(name, settings, http=http, public_http=http).discover()
            except FetchError as error:
                problems.append(f"providers.{name}.issuer: {error}. Check the issuer, and that it is reachable.")
    return problems


def find_config_warnings(config: Config) -> Iterator[str]:
    """Yields settings that are valid but probably unintended."""
    owners: dict[str, str] = {}
    for agent_id, key_set in config.agent_keys.items():
        first_owners = {owners.setdefault(key.thumbprint, agent_id) for key in key_set.keys}
        for owner in sorted(first_owners - {agent_id}):
            yield (
                f"agents.{agent_id}.jwks_file: agents.{owner} has the same key, so each can act as the other. "
                "Use a separate key for each agent."
            )
    yield from _find_lifetime_warnings(config)


def _find_lifetime_warnings(config: Config) -> Iterator[str]:
    chain_lifetimes = []
    for agent_id, agent in config.agents.items():
        if agent.list_start_keys():
            chain_lifetimes.append(config.get_chain_seconds(agent_id))
        elif agent.chain_seconds is not None:
            yield (
                f"agents.{agent_id}.chain_seconds: it has no effect, because {agent_id} has no redirect_uris, "
                "starts_from or acts_alone, and so starts no chain. Set it on the originating client."
            )
    max_chain_seconds = max(chain_lifetimes, default=config.chain_seconds)
    if config.approval_seconds > max_chain_seconds:
        yield (
            f"approval_seconds: {config.approval_seconds} exceeds the longest chain lifetime, {max_chain_seconds} s, "
            "and an approval expires with its chain. Raise chain_seconds, at the top level or for the originating "
            "client."
        )
