"""The objects that a reload replaces."""

import httpx

from hopseal.http.client_factory import select_client
from hopseal_broker.broker.services import Services
from hopseal_broker.config import Config
from hopseal_broker.keys.agent_keys import AgentKeys
from hopseal_broker.upstream import OidcProvider


class ConfigSnapshot:
    """One version of the config, with the agent key sets and OpenID providers that it declares.

    Args:
        config: The validated config.
        services: Supplies the HTTP clients.
        previous: The snapshot being replaced. Its fetched keys are reused unless `private_hosts` has changed.
    """

    def __init__(self, config: Config, services: Services, previous: ConfigSnapshot | None = None) -> None:
        if previous is not None and previous.config.private_hosts != config.private_hosts:
            previous = None
        self.config: Config = config
        self.http = services.http
        self.public_http = services.public_http
        self.agent_keys: AgentKeys = AgentKeys(config, self.get_http_client, previous.agent_keys if previous else None)
        self.providers: dict[str, OidcProvider] = {}
        for name, settings in config.providers.items():
            if previous is not None and previous.config.providers.get(name) == settings:
                self.providers[name] = previous.providers[name]
            else:
                self.providers[name] = OidcProvider(
                    name, settings, http=self.http, public_http=self.public_http, private_hosts=config.private_hosts
                )

    def get_http_client(self, url: str) -> httpx.AsyncClient:
        """Returns the client for a configured `url` whose DNS records a third party may control."""
        return select_client(url, self.config.private_hosts, self.http, self.public_http)
