"""Runs `hopseal demo`, scripted and in a browser."""

import asyncio
import os
import re
import signal
from unittest.mock import AsyncMock, Mock

import pytest

from hopseal_broker import demo
from hopseal_broker.approvals import checks
from hopseal_trip import payments
from tests.support.processes import HOPSEAL_EXECUTABLE, run_cli


def assert_agent_processes_exited(output):
    process_ids = set(map(int, re.findall(r"process (\d+)", output)))
    assert len(process_ids) == 2
    for process_id in process_ids:
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)


async def test_the_processor_honours_idempotency_keys_across_instances(tmp_path):
    charge = payments.Charge("local|alice", "412.50", "EUR", payments.HOTEL)
    first, second = (payments.Processor(tmp_path / "processor.db") for _ in range(2))
    await asyncio.gather(*(processor.charge(charge, idempotency_key="key") for processor in (first, second, first)))
    with pytest.raises(ValueError, match="different charge"):
        await second.charge(payments.Charge("local|alice", "1.00", "EUR", payments.HOTEL), idempotency_key="key")
    assert payments.Processor(tmp_path / "processor.db").charges == {"key": charge}


def test_the_demo_pays_once_and_shows_five_rejections(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "TMPDIR": str(tmp_path)}
    output = run_cli("demo", cwd=tmp_path, env=environment).stdout
    assert "killed with SIGKILL during the pause" in output
    assert_agent_processes_exited(output)
    assert "412.50 EUR to Hotel Lisboa" in output
    assert "Charges made: 1." in output
    assert "hop booking ? payments [payments:charge]" in output
    assert sum(line.startswith("REJECTED") for line in output.splitlines()) == 5
    assert list(tmp_path.iterdir()) == []


async def test_the_demo_fails_if_an_invalid_request_is_accepted(monkeypatch, capsys):
    monkeypatch.setattr(checks, "validate_redemption_details", lambda approved, actual: actual)
    # The invalid requests need neither the trip nor the payments agent's process.
    monkeypatch.setattr(demo.TripScenario, "run", AsyncMock(return_value=True))
    monkeypatch.setattr(demo.PaymentsProcess, "start_agent", AsyncMock())
    monkeypatch.setattr(demo.PaymentsProcess, "spawn_standby", Mock())
    assert not await demo.run_demo(browser=False)
    assert "NOT REJECTED AS EXPECTED  A changed amount" in capsys.readouterr().out


async def test_a_stop_signal_leaves_no_process_or_file(tmp_path, monkeypatch, capsys):
    processes = []

    async def interrupt_startup(payments_process, broker):
        processes.append(payments_process.spawn_standby())
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(demo.PaymentsProcess, "start_agent", interrupt_startup)
    assert not await demo.run_demo(browser=False)
    assert "The demo was interrupted." in capsys.readouterr().out
    assert [process.returncode for process in processes] == [-signal.SIGKILL]
    assert list(tmp_path.iterdir()) == []


async def test_the_interactive_demo_completes_in_a_browser(page, console, tmp_path):
    console.expect("ERR_CONNECTION_REFUSED.*/events")  # The page outlives the demo.
    environment = os.environ | {"BROWSER": "true", "TMPDIR": str(tmp_path)}
    output_lines = []
    process = await asyncio.create_subprocess_exec(
        HOPSEAL_EXECUTABLE, "demo", "--browser", env=environment, stdout=asyncio.subprocess.PIPE
    )

    async def follow_link(button):
        while not re.match("   .* http", line := (await process.stdout.readline()).decode()):
            assert line, "the demo ended early"
            output_lines.append(line)
        await page.goto(line.split()[-1])
        await page.get_by_role("button", name=button).click()
        await page.wait_for_url("**/inbox" if button != "Approve" else "**/approvals/*")

    try:
        for button in ("Create passkey", "Allow", "Approve"):
            await follow_link(button)
        assert b"Charges made: 1." in await process.stdout.readuntil(b"Press Ctrl-C to stop.")
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Download the receipt").click()
        assert await (await download.value).failure() is None
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0
        assert_agent_processes_exited("".join(output_lines))
        assert list(tmp_path.glob("hopseal-demo-*")) == []
    finally:
        if process.returncode is None:
            process.kill()
