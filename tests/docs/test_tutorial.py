"""Follows docs/tutorial.md: saves its files, and runs its commands in one shell.

The run differs from a reader's in three ways: it uses free ports, a software passkey, and this suite's virtual
environment instead of the installation step.
"""

import asyncio
import contextlib
import os
import re
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

import httpx

from hopseal_broker.testing import Person
from hopseal_broker.testing.person import Page
from tests.docs.test_samples import TUTORIAL, iter_code_blocks
from tests.support.processes import find_free_port

END_MARKER = "-- the block has run --"


@contextlib.asynccontextmanager
async def open_shell(directory):
    """Yields a shell that exits at the first failed command. Its process group is killed after the block."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # A reader has none of this suite's pytest settings, nor its plugins, which are slow to load.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise each command recompiles the broker.
    env["PYTEST_ADDOPTS"] = "--assert=plain"  # The hook that rewrites asserts slows every import.
    env |= {
        "PATH": path,
        "LC_ALL": "C",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_asyncio.plugin",
    }
    shell = await asyncio.create_subprocess_exec(
        "bash", "-e", stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd=directory, env=env, start_new_session=True
    )
    try:
        yield shell
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        await shell.communicate()


async def run_commands(shell, commands):
    shell.stdin.write(f"{commands}echo '{END_MARKER}'\n".encode())
    output = ""
    while END_MARKER not in (line := (await shell.stdout.readline()).decode()):
        output += line
        assert line, f"{commands}failed:\n{output}"
    return output


async def wait_for_server(shell, url, job_count):
    """Waits for any response from `url`. Fails as soon as fewer than `job_count` background jobs are running."""
    async with httpx.AsyncClient(trust_env=False) as http, asyncio.timeout(60):
        while True:
            with contextlib.suppress(httpx.TransportError):
                return await http.get(url)
            running = await run_commands(shell, "jobs -r\n")
            assert running.count("Running") == job_count, f"A server did not start:\n{running}"
            await asyncio.sleep(0.1)


async def complete_browser_steps(issuer, invite, app):
    """Performs the tutorial's numbered browser steps, and returns the last page's text."""
    async with Person(issuer) as alice, httpx.AsyncClient(base_url=app, timeout=30, trust_env=False) as tab:
        await alice.enrol(invite)
        callback = await alice.allow((await tab.get("/")).headers["location"])
        approval, result = Page((await tab.get(callback)).text).find_values("href")
        await alice.approve(approval)
        return (await tab.get(result)).text


async def test_the_tutorial_ends_in_a_payment_and_a_passing_test(tmp_path):
    ports = {}
    while len(set(ports.values())) < 3:
        ports = {documented_port: str(find_free_port()) for documented_port in ("8400", "8401", "8402")}
    issuer, shop, app = f"http://localhost:{ports['8400']}", *(f"http://127.0.0.1:{ports[n]}" for n in ("8401", "8402"))
    install, *steps = iter_code_blocks(TUTORIAL)
    assert "pip install . pytest pytest-asyncio" in install.code

    transcript = ""
    async with open_shell(tmp_path) as shell:
        for step in steps:
            code = re.sub("|".join(ports), lambda port: ports[port[0]], step.code)
            if step.language == "sh":
                transcript += await run_commands(shell, code)
                if "hopseal serve" in code:
                    await wait_for_server(shell, f"{issuer}/health/ready", job_count=1)
            elif step.language == "text":
                for url in (f"{shop}/.well-known/oauth-protected-resource", f"{app}/favicon.ico"):
                    await wait_for_server(shell, url, job_count=3)
                invite = re.search(rf"{issuer}/\S+#\S+", transcript)[0]
                assert await complete_browser_steps(issuer, invite, app) == code.strip()
            else:
                name = re.search(r"`([\w.]+)`:\s*\Z", step.preceding_text)
                assert name, f"The text before line {step.line} does not end with the name of a file"
                (tmp_path / name[1]).write_text(code)

    assert re.search(r"^1 passed", transcript, re.MULTILINE)
    assert "Traceback" not in transcript
