"""Injects faults, only into processes that the test started. Each lasts until the clients have observed it."""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
from pathlib import Path

import psycopg


@contextlib.contextmanager
def limit_file_size(replica, size):
    """Makes any write past offset `size` fail in `replica`, as on a full disk."""
    original_limits = resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE, original_limits)


@contextlib.asynccontextmanager
async def stop_cluster(cluster):
    """Stops PostgreSQL without a checkpoint, so that the restart must recover from the WAL."""
    await asyncio.to_thread(cluster.stop)
    try:
        yield
    finally:
        await asyncio.to_thread(cluster.start)


class FaultInjector:
    def __init__(self, replicas, cluster, database, history, random):
        self._replicas = replicas
        self._cluster = cluster
        self._database = database
        self._history = history
        self._random = random

    async def run_round(self):
        """Injects every fault in a seeded order, and waits for redemptions between them."""
        faults = [self.kill_one, self.kill_one, self.kill_both, self.fail_writes, self.reload_config]
        if self._cluster:
            faults.append(self.restart_database)
        for fault in self._random.sample(faults, len(faults)):
            await self._history.wait_for_increase("redeem 200", self._random.randint(2, 6))
            await fault()

    async def kill_one(self):
        await self._kill([self._random.choice(self._replicas)])

    async def kill_both(self):
        """On SQLite this is a database restart: the next process to open the file recovers the WAL."""
        await self._kill(self._replicas)

    async def _kill(self, replicas):
        for replica in replicas:
            replica.kill()
            self._history.counts["kills"] += 1
        await asyncio.gather(*(replica.start() for replica in replicas))

    async def reload_config(self):
        for replica in self._replicas:
            os.kill(replica.process.pid, signal.SIGHUP)
        await self._history.wait_for_increase("redeem 200", 2)
        self._history.counts["reloads"] += 1

    async def restart_database(self):
        async with stop_cluster(self._cluster):
            await self._history.wait_for_increase("503", 10)
        self._history.counts["database restarts"] += 1

    async def fail_writes(self):
        if self._cluster:
            await self._fail_postgresql_writes()
        else:
            # A limit inside the write-ahead log can let the first part of a commit through.
            with limit_file_size(self._random.choice(self._replicas), self._random.randrange(512 * 1024)):
                await self._history.wait_for_increase("503", 10)
        self._history.counts["write outages"] += 1

    async def _fail_postgresql_writes(self):
        """PostgreSQL panics when it cannot write its log, and replaces its processes with ones that have no limit."""
        async with await self._connect() as connection:
            (data_directory,) = await (await connection.execute("SHOW data_directory")).fetchone()
            writers_query = "SELECT pid FROM pg_stat_activity WHERE backend_type IN ('walwriter', 'client backend')"
            pids = [pid for (pid,) in await (await connection.execute(writers_query)).fetchall()]
        # Only a process of the same user is sure to be allowed to set the limit.
        owner_uid = Path(data_directory).stat().st_uid
        for pid in pids:
            command = ["prlimit", f"--pid={pid}", "--fsize=0", "--core=0"]
            result = await asyncio.to_thread(subprocess.run, command, user=owner_uid, capture_output=True, text=True)
            assert result.returncode == 0 or not Path(f"/proc/{pid}").exists(), result.stderr
        async with asyncio.timeout(60):
            while any(Path(f"/proc/{pid}").exists() for pid in pids):
                await asyncio.sleep(0.02)
        await (await self._connect()).close()

    async def _connect(self):
        async with asyncio.timeout(60):
            while True:
                with contextlib.suppress(psycopg.OperationalError):
                    return await psycopg.AsyncConnection.connect(self._database, autocommit=True)
                await asyncio.sleep(0.05)
