"""Caches the digests of pinned agent cards, so that issuing a hop needs no read."""

import logging

from hopseal_broker.store import Store
from hopseal_broker.store.engine import change_events
from hopseal_broker.store.engine.database import DatabaseUnavailable
from hopseal_broker.store.oauth import card_pins

log = logging.getLogger(__name__)

REFRESH_INTERVAL_SECONDS = 60
RETRY_SECONDS = 1


class CardPinCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        with store.database.open_connection() as connection:
            self.digests = card_pins.list_pin_digests(connection)

    async def run_refresh_loop(self) -> None:
        with self._store.watchers.watch(change_events.PINS_TOPIC) as watch:
            while True:
                delay_seconds = REFRESH_INTERVAL_SECONDS
                try:
                    self.digests = await self._store.read(card_pins.list_pin_digests)
                except DatabaseUnavailable as error:
                    log.warning("Could not check the card pins: %s", error)
                    delay_seconds = RETRY_SECONDS
                await watch.wait(delay_seconds)
