"""`Agent`: an agent's identity, and the connections and background tasks that it owns."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Coroutine
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import httpx

from hopseal.client.broker_client import BrokerClient
from hopseal.errors import HopsealError
from hopseal.http.client_factory import REQUEST_TIMEOUT_SECONDS, create_agent_client, create_agent_transport
from hopseal.http.connection_pools import ConnectionPools
from hopseal.http.loop_local import LoopLocal
from hopseal.http.request_slots import RequestSlots
from hopseal.wire import urls
from hopseal.wire.jose import PrivateKey
from hopseal.wire.tokens import Receipt

MAX_CALLEE_STREAMS = 256  # Further tasks are polled.
MAX_FOLLOWED_PAUSED_TASKS = 64  # Further tasks wait on the approval feed as soon as they pause.
MAX_SHORT_REQUEST_SECONDS = 30  # A request with a longer read timeout takes no request slot.

_REQUIRED_VARIABLES = ("HOPSEAL_ISSUER", "HOPSEAL_AGENT_ID", "HOPSEAL_KEY_FILE")
_ENVIRONMENT_HINT = "`hopseal agent add` prints an agent's environment."


class Agent:
    """An agent that is registered in the broker's config. The constructor's arguments are also attributes.

    Args:
        issuer: The broker's issuer URL, exactly as in its config.
        agent_id: The agent's ID in the broker's config. The attribute is `id`.
        key: The private key whose public key is registered for the agent.
        url: The agent's registered URL, which is its audience value. None for an app that receives no calls.
        state_directory: Where an agent that receives calls stores its state. The default is HOPSEAL_STATE_DIR, or
            else the platform's per-user state directory.

    Raises:
        TypeError: `key` is not a PrivateKey.
        ValueError: `issuer` or `url` is neither an https URL nor an http URL with a loopback host.
    """

    def __init__(
        self,
        *,
        issuer: str,
        agent_id: str,
        key: PrivateKey,
        url: str | None = None,
        state_directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(key, PrivateKey):
            raise TypeError("key must be a hopseal.PrivateKey; load one with PrivateKey.from_pem")
        self.issuer = urls.require_secure(issuer, name="issuer")
        self.id = agent_id
        self.key = key
        self.url = None if url is None else urls.require_secure(url, name="url")
        state_directory = state_directory or os.environ.get("HOPSEAL_STATE_DIR")
        self.state_directory = Path(state_directory) if state_directory else None
        # The underscored members are internal to the SDK, not to this class: other SDK modules use them.
        self._started_at = int(time.time())
        self._broker = BrokerClient(self.issuer, agent_id, key)
        self._callee_transports = ConnectionPools(create_agent_transport)
        self._callee_request_slots = LoopLocal(RequestSlots)
        # These two are only acquired without blocking, from any event loop.
        self._callee_stream_slots = threading.Semaphore(MAX_CALLEE_STREAMS)
        self._paused_task_slots = threading.Semaphore(MAX_FOLLOWED_PAUSED_TASKS)
        self._background_tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def from_env(cls) -> Self:
        """Create an agent from HOPSEAL_ISSUER, HOPSEAL_AGENT_ID, HOPSEAL_KEY_FILE and the optional HOPSEAL_AGENT_URL.

        Returns:
            The agent. No request has been sent yet.

        Raises:
            HopsealError: A required variable is not set, a URL is invalid, or the key file is unusable.
        """
        missing_names = [name for name in _REQUIRED_VARIABLES if not os.environ.get(name)]
        if missing_names:
            raise HopsealError(f"Set {', '.join(missing_names)}. {_ENVIRONMENT_HINT}")
        key = _load_key_file(Path(os.environ["HOPSEAL_KEY_FILE"]))
        url = os.environ.get("HOPSEAL_AGENT_URL") or None
        try:
            issuer = urls.require_secure(os.environ["HOPSEAL_ISSUER"], name="HOPSEAL_ISSUER")
            if url:
                urls.require_secure(url, name="HOPSEAL_AGENT_URL")
        except ValueError as error:
            raise HopsealError(f"{error}. {_ENVIRONMENT_HINT}") from None
        return cls(issuer=issuer, agent_id=os.environ["HOPSEAL_AGENT_ID"], key=key, url=url)

    def __repr__(self) -> str:
        return f"<Agent {self.id} of {self.issuer}>"

    async def list_receipts(self, *, since: datetime | float | None = None) -> list[Receipt]:
        """List the broker's receipts for this agent's own redemptions.

        Args:
            since: Omit receipts that were redeemed before this datetime, or these seconds since the Unix epoch.

        Returns:
            The verified receipts, oldest first.

        Raises:
            BrokerError: The broker rejected the request.
            BrokerUnavailable: The broker sent no usable response.
        """
        form = {}
        if since is not None:
            timestamp = since.timestamp() if isinstance(since, datetime) else since
            form["since"] = str(max(int(timestamp), 0))
        return await self._broker.fetch_receipts(form)

    async def aclose(self) -> None:
        """Stop the agent's background tasks, and close its connections on the running event loop."""
        await self._stop_background_tasks()
        await self._broker.close_connections()
        await self._callee_transports.aclose()

    def _start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in a task that `_stop_background_tasks` waits for."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def _stop_background_tasks(self) -> None:
        await self._broker.feed.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._background_tasks), REQUEST_TIMEOUT_SECONDS)

    def _create_callee_client(self, url: str, *, read_timeout: float) -> httpx.AsyncClient:
        """Return a client with its own headers and cookies, on the shared transport for `url`. Do not close it."""
        slots = self._callee_request_slots.get(url) if read_timeout <= MAX_SHORT_REQUEST_SECONDS else None
        return create_agent_client(self._callee_transports.get(url), read_timeout=read_timeout, slots=slots)


def _load_key_file(path: Path) -> PrivateKey:
    # The messages omit `path`, in case HOPSEAL_KEY_FILE was set to the key itself.
    try:
        return PrivateKey.from_pem(path.read_bytes())
    except OSError as error:
        raise HopsealError(f"HOPSEAL_KEY_FILE names no readable file ({error.strerror}). {_ENVIRONMENT_HINT}") from None
    except ValueError as error:
        raise HopsealError(f"HOPSEAL_KEY_FILE names an unusable file: {error}. {_ENVIRONMENT_HINT}") from None
