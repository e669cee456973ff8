"""The objects that live as long as the process."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hopseal.http.client_factory import create_client
from hopseal.http.ssrf import PublicTransport
from hopseal_broker.config import Config
from hopseal_broker.http.rate_limits import RequestLimits
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.keys.signing_keys import SigningKeys
from hopseal_broker.notifications import web_push_channel
from hopseal_broker.observability.error_recorder import ErrorRecorder
from hopseal_broker.store import Store
from hopseal_broker.store.engine import backup_marker
from hopseal_broker.store.engine.database import RESPONSE_TIMEOUT_SECONDS, Database
from hopseal_broker.store.oauth import signing_keys
from hopseal_broker.store.oauth.card_pin_cache import CardPinCache


class Services:
    """The store, keys, HTTP clients and rate limiters. They depend only on config keys that a reload cannot change."""

    def __init__(self, config: Config) -> None:
        self.vault = Vault(config.directory / config.secret_file)
        database = Database.open(
            config.database,
            config.directory,
            synchronous_standby=config.synchronous_standby,
            timeout_seconds=RESPONSE_TIMEOUT_SECONDS,
        )
        self.keys = SigningKeys(config.issuer, self.vault)
        with database.begin_transaction() as connection:
            backup_marker.reject_backup(connection)
            self.keys.load(signing_keys.ensure_signing_key(connection, self.keys.generate_key, now=time.time()))
            vapid_key = web_push_channel.ensure_vapid_key(connection, self.vault)
        self.store = Store(database)
        self.pins = CardPinCache(self.store)
        self.http = create_client()
        self.public_http = create_client(PublicTransport())
        self.web_push = web_push_channel.WebPushChannel(vapid_key, self.public_http, issuer=config.issuer)
        self.limits = RequestLimits()
        self.error_recorder = ErrorRecorder(self.store)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Closes the store and the HTTP clients when the block exits."""
        async with self.http, self.public_http:
            try:
                yield
            finally:
                await self.store.close()
