"""A throwaway PgBouncer on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.processes import find_free_port


@contextlib.contextmanager
def run_pgbouncer(cluster, *, pool_mode="transaction"):
    """Runs PgBouncer in front of `cluster`, and yields its port."""
    binary = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not binary:
        pytest.skip("PgBouncer is not installed")
    port = find_free_port()
    with tempfile.TemporaryDirectory(prefix="hopseal-pgbouncer-") as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "users").write_text('"hopseal" ""\n"unprivileged" ""\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {directory / 'users'}\npool_mode = {pool_mode}\n"
            "default_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 0\n"
        )
        user = "nobody" if os.geteuid() == 0 else None  # PgBouncer does not run as root.
        with subprocess.Popen([binary, "--quiet", directory / "pgbouncer.ini"], user=user) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.02)
                assert process.poll() is None, "PgBouncer exited"
                yield port
            finally:
                process.kill()
