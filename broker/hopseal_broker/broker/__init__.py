"""The composition root: the services, config and background tasks that request handlers use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hopseal_broker.broker.background_tasks import BackgroundTasks
from hopseal_broker.broker.config_snapshot import ConfigSnapshot
from hopseal_broker.broker.services import Services
from hopseal_broker.config import Config
from hopseal_broker.errors import OperatorError
from hopseal_broker.notifications import apprise_channel
from hopseal_broker.upstream.connection_client import ConnectionClient

RESTART_ONLY_KEYS = (
    "issuer",
    "database",
    "synchronous_standby",
    "secret_file",
    "trusted_proxies",
    "keep_alive_seconds",
)


class Broker:
    """The process's `Services` and `BackgroundTasks`, paired with one `ConfigSnapshot`.

    A reload creates a new `Broker`, so a request uses the same config from start to finish.

    Args:
        config: The validated config.
        previous: The broker whose services and background tasks this one shares; only `with_config` passes it.
            If None, the constructor migrates the database and loads the keys, so that it fails before the server
            listens.

    Raises:
        OperatorError: The notification URLs, the secret file or the database cannot be used.
    """

    def __init__(self, config: Config, *, previous: Broker | None = None) -> None:
        if previous is None:
            apprise_channel.require_valid_urls(config.notify)
            services = Services(config)
            snapshot = ConfigSnapshot(config, services)
            background_tasks = BackgroundTasks(services, config)
        else:
            services = previous.services
            snapshot = ConfigSnapshot(config, services, previous.snapshot)
            background_tasks = previous.background_tasks
        self.services: Services = services
        self.snapshot: ConfigSnapshot = snapshot
        self.background_tasks: BackgroundTasks = background_tasks

        # Attributes rather than properties, because each token exchange reads several of them.
        self.vault = services.vault
        self.keys = services.keys
        self.store = services.store
        self.pins = services.pins
        self.http = services.http
        self.public_http = services.public_http
        self.web_push = services.web_push
        self.limits = services.limits
        self.error_recorder = services.error_recorder
        self.config = snapshot.config
        self.agent_keys = snapshot.agent_keys
        self.providers = snapshot.providers

    def with_config(self, config: Config) -> Broker:
        """Returns a broker with the same services and `config`, and switches the background tasks to `config`.

        Raises:
            OperatorError: `require_reloadable` rejects `config`. Nothing has changed.
        """
        self.require_reloadable(config)
        broker = Broker(config, previous=self)
        self.background_tasks.config = config
        return broker

    def require_reloadable(self, config: Config) -> None:
        """Raises OperatorError if `config` changes one of `RESTART_ONLY_KEYS` or has an invalid notification URL."""
        changed_keys = [key for key in RESTART_ONLY_KEYS if getattr(config, key) != getattr(self.config, key)]
        if changed_keys:
            raise OperatorError(f"A change of {', '.join(changed_keys)} requires a restart.")
        apprise_channel.require_valid_urls(config.notify)

    def create_connection_client(self, name: str) -> ConnectionClient:
        # RFC 9700 §4.4.2.2: a separate redirect URI for each connection prevents mix-up attacks.
        redirect_uri = self.config.url(f"/connections/{name}/callback")
        return ConnectionClient(self.config.connections[name], self.http, redirect_uri=redirect_uri)

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Runs the background tasks for the duration of the block, then closes the services."""
        async with self.services.open(), self.background_tasks.run():
            yield
