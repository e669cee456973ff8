"""Runs the `hopseal` command as a subprocess."""

import asyncio
import contextlib
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from hopseal.http.responses import get_tls_context
from tests.support.forked_processes import run_forked_cli

HOPSEAL_EXECUTABLE = Path(sys.executable).with_name("hopseal")


def run_cli(*arguments, status=0, cwd=None, **options):
    """With `options`, which `subprocess.run` takes, it runs the installed executable. Otherwise it forks."""
    arguments = [str(argument) for argument in arguments]
    if options:
        command = [HOPSEAL_EXECUTABLE, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=cwd, **options)
    else:
        result = run_forked_cli(arguments, timeout=90, cwd=cwd)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


async def run_broker_command(broker, *arguments, status=0):
    """Runs a command with a running broker's config, without blocking the broker's event loop."""
    return await asyncio.to_thread(run_cli, *arguments, "--config", broker.config_file, status=status)


def find_free_port():
    """Returns a port below the ephemeral range, so that no outgoing connection takes it before it is bound."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.asynccontextmanager
async def run_replica(config_file, *arguments, port=None, log=None):
    """Runs `hopseal serve` with stderr appended to `log`, and yields the ready process. `at` is its base URL."""
    port = port or find_free_port()
    serve_arguments = ("serve", "--config", config_file, "--port", str(port), *arguments)
    with log.open("ab") if log else contextlib.nullcontext() as stderr:
        process = await asyncio.create_subprocess_exec(HOPSEAL_EXECUTABLE, *serve_arguments, stderr=stderr)
    process.at = f"http://127.0.0.1:{port}"
    async with wait_until_listening(process, f"{process.at}/health/ready"):
        yield process


@contextlib.asynccontextmanager
async def wait_until_listening(process, url):
    """Waits until `url` returns 200, and terminates `process` after the block."""
    try:
        async with httpx.AsyncClient(verify=get_tls_context()) as http, asyncio.timeout(60):
            while True:
                assert process.returncode is None, "the server did not start"
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(url)).status_code == 200:
                        break
                await asyncio.sleep(0.05)
        yield
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
