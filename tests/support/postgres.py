"""A throwaway PostgreSQL cluster, from the installed server binaries."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.processes import find_free_port


class Cluster:
    def __init__(self, binaries, directory, primary=None):
        self._binaries = binaries
        self._directory = directory
        self._database_numbers = itertools.count()
        # PostgreSQL does not run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        self.port = find_free_port()
        if primary:
            source = ["--host=127.0.0.1", f"--port={primary.port}", "--username=hopseal"]
            self._run("pg_basebackup", *source, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            return
        self._run("initdb", "--username=hopseal", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def _run(self, program, *arguments):
        command = [self._binaries / program, "--pgdata", self._directory / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._directory, check=True, capture_output=True)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "--log", self._directory / "log", "--options", options)

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def execute(self, statement):
        with psycopg.connect(f"postgresql://hopseal@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def convert_to_archive_recovery(self):
        """Makes a standby that has not started recover from its own WAL files, and then start a new timeline."""
        data_directory = self._directory / "data"
        (data_directory / "standby.signal").rename(data_directory / "recovery.signal")
        (data_directory / "postgresql.auto.conf").write_text("restore_command = 'false'\n")

    def convert_to_primary(self):
        """Makes a standby that has not started an independent copy on the same timeline."""
        (self._directory / "data" / "standby.signal").unlink()
        (self._directory / "data" / "postgresql.auto.conf").write_text("")

    def replace_with(self, standby):
        """Promotes `standby`, which has not started, at this stopped cluster's port."""
        data_directory = self._directory / "data"
        shutil.rmtree(data_directory)
        (standby._directory / "data").rename(data_directory)
        (data_directory / "postgresql.auto.conf").write_text("")
        self.start()
        self.promote()

    def stop(self):
        if not (self._directory / "data" / "postmaster.pid").exists():
            return
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def create_database(self):
        server, name = f"postgresql://hopseal@127.0.0.1:{self.port}", f"test_{next(self._database_numbers)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


def find_binaries():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


@contextlib.contextmanager
def run_cluster():
    with tempfile.TemporaryDirectory(prefix="hopseal-postgres-") as directory:
        cluster = Cluster(find_binaries(), Path(directory))
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


@contextlib.contextmanager
def create_standby(primary):
    """Yields a standby that has not started, so it lacks every later commit until it does."""
    with tempfile.TemporaryDirectory(prefix="hopseal-standby-") as directory:
        standby = Cluster(find_binaries(), Path(directory), primary)
        try:
            yield standby
        finally:
            standby.stop()


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        pytest.skip("PostgreSQL's server binaries are not installed")
    with run_cluster() as cluster:
        yield cluster
