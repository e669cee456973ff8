"""Change notifications across workers. A watcher is told only the topic, so it reads the store again."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select
from sqlmodel import col
lazy import psycopg  # A broker on SQLite never loads it.

from hopseal_broker.store.engine.rows import get_table
from hopseal_broker.store.models import Event

_CHANNEL = "hopseal_events"
_INSERT_EVENT = insert(get_table(Event))
_SELECT_EVENTS_AFTER = select(get_table(Event)).where(col(Event.seq) > bindparam("seq")).order_by(col(Event.seq))

PINS_TOPIC = "card pins"
KEYS_TOPIC = "signing keys"
KEYS_LOADED_TOPIC = "signing keys loaded"  # Local to a worker: it has loaded new keys.


def build_feed_topic(audience: str) -> str:
    return f"feed {audience}"


def build_approval_topic(approval_id: str) -> str:
    return f"approval {approval_id}"


def build_agent_approvals_topic(agent_id: str) -> str:
    return f"approvals via {agent_id}"


def build_inbox_topic(principal: str) -> str:
    return f"inbox {principal}"


def publish_events(
    connection: Connection, topics: Iterable[str], *, now: float, approval_paths: Mapping[str, str] | None = None
) -> None:
    """Inserts an event for each topic. The write lock makes events commit in `seq` order, so readers miss none.

    `approval_paths` has the path of each changed approval, by ID. Each agent in it gets an event in its approval feed.
    """
    events: list[tuple[str, str | None]] = [(topic, None) for topic in set(topics)]
    for approval_id, path in (approval_paths or {}).items():
        events += [(build_agent_approvals_topic(agent_id), approval_id) for agent_id in path.split()]
    if rows := [{"topic": topic, "subject": subject, "at": int(now)} for topic, subject in events]:
        connection.execute(_INSERT_EVENT, rows)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"NOTIFY {_CHANNEL}")


def write_probe_event(connection: Connection, *, now: float) -> None:
    """Inserts an event with no topic, to test that the database is writable."""
    connection.execute(_INSERT_EVENT, {"topic": "", "at": int(now)})


async def listen_for_notifications(parameters: dict[str, Any], poll_signal: Watch) -> None:
    """Wakes `poll_signal` on each NOTIFY. A lost notification only delays events until the next poll."""
    while True:
        with contextlib.suppress(psycopg.Error):
            async with await psycopg.AsyncConnection.connect(**parameters, autocommit=True) as listener:
                await listener.execute(f"LISTEN {_CHANNEL}")
                poll_signal.wake()
                async for _ in listener.notifies():
                    poll_signal.wake()
        await asyncio.sleep(1)


def list_events_after(connection: Connection, seq: int) -> list[tuple[int, str]]:
    return [(row.seq, row.topic) for row in connection.execute(_SELECT_EVENTS_AFTER, {"seq": seq})]


class Watch:
    """An event that resets after each `wait`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def wake(self) -> None:
        self._event.set()

    async def wait(self, timeout_seconds: float) -> None:
        """Returns once `wake` has been called since the previous wait, or after `timeout_seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._event.wait()
        self._event.clear()


class Watchers:
    """One worker's watches, by topic."""

    def __init__(self) -> None:
        self.is_draining = False  # True during shutdown: long polls and streams must end.
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)

    @contextlib.contextmanager
    def watch(self, *topics: str) -> Iterator[Watch]:
        """Subscribes to `topics`. Enter it before the first read, so that no change before the wait is missed."""
        watch = Watch()
        for topic in topics:
            self._watches[topic].add(watch)
        try:
            yield watch
        finally:
            for topic in topics:
                self._watches[topic].remove(watch)
                if not self._watches[topic]:
                    del self._watches[topic]

    def wake(self, topic: str) -> None:
        for watch in self._watches.get(topic, ()):
            watch.wake()

    def wake_all(self) -> None:
        for topic in self._watches:
            self.wake(topic)

    def drain(self) -> None:
        self.is_draining = True
        self.wake_all()
