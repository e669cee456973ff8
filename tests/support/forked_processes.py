"""Child processes that are forked from a server with Hopseal already imported, since imports dominate their startup."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hopseal_broker import cli

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [
        "hopseal_broker.cli",
        "hopseal_broker.server.process",
        "alembic.command",
        "psycopg",
        "sqlalchemy.dialects.postgresql",
        "tests.fault_injection.agent_server",
        "tests.support.forked_processes",
    ]
)


def run_forked_cli(arguments, *, timeout, cwd=None):
    """Runs `hopseal` in its own process, and returns what `subprocess.run` would."""
    with tempfile.TemporaryDirectory() as directory:
        output_files = (Path(directory, "stdout"), Path(directory, "stderr"))
        child_arguments = (arguments, cwd or Path.cwd(), dict(os.environ), output_files)
        process = PROCESS_CONTEXT.Process(target=_run_main, args=child_arguments)
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        return subprocess.CompletedProcess(arguments, process.exitcode, *(file.read_text() for file in output_files))


def _run_main(arguments, cwd, environment, output_files):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(output_files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["hopseal", *arguments]
    cli.main()
