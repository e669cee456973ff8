"""Connection pools, cached by event loop and URL."""

import httpx

from hopseal.http.loop_local import LoopLocal


class ConnectionPools[Pool: httpx.AsyncClient | httpx.AsyncBaseTransport](LoopLocal[Pool]):
    """One client or transport for each event loop and URL: a connection works only on the loop that opened it."""

    async def aclose(self) -> None:
        """Close the running event loop's pools."""
        for pool in self.pop_all():
            await pool.aclose()
