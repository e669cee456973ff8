"""Agents' public keys, from a file or from a `jwks_uri`."""

from collections.abc import Callable

import httpx

from hopseal.http.jwks_cache import RemoteKeySet
from hopseal.http.responses import fetch_json
from hopseal.wire.jose import Claims, KeySet
from hopseal_broker.config import Config


class AgentKeys:
    """The public key set of each configured agent.

    Args:
        config: Declares the agents.
        get_http_client: Returns the client with which to fetch a `jwks_uri`.
        previous: Its fetched key sets are reused, so that a reload during a JWKS outage does not reject agents.
    """

    def __init__(
        self, config: Config, get_http_client: Callable[[str], httpx.AsyncClient], previous: AgentKeys | None = None
    ) -> None:
        def create_key_set(url: str) -> RemoteKeySet:
            return RemoteKeySet(lambda: fetch_json(get_http_client(url), url))

        self._static: dict[str, KeySet] = {}
        self._remote: dict[str, RemoteKeySet] = {}
        self._remote_by_url: dict[str, RemoteKeySet] = {}
        for agent_id, agent in config.agents.items():
            url = agent.jwks_uri
            if not url:
                # An audience that accepts Bearer tokens may have no keys.
                self._static[agent_id] = config.agent_keys.get(agent_id) or KeySet(())
                continue
            if url not in self._remote_by_url:
                cached_key_set = previous._remote_by_url.get(url) if previous else None
                self._remote_by_url[url] = cached_key_set or create_key_set(url)
            self._remote[agent_id] = self._remote_by_url[url]

    async def get_keys(self, agent_id: str) -> KeySet:
        """Returns the agent's key set. Raises FetchError if its `jwks_uri` is unavailable."""
        return self._static.get(agent_id) or await self._remote[agent_id].get_keys()

    async def verify(self, agent_id: str, token: str) -> Claims:
        """Returns the claims of `token`. Raises InvalidToken unless the agent signed it, or FetchError."""
        if keys := self._static.get(agent_id):
            return keys.verify(token)
        return await self._remote[agent_id].verify(token)
