"""`hopseal demo`."""

from typing import Annotated
lazy import asyncio

import typer

lazy from hopseal_broker.demo import run_demo


def start_demo(
    browser: Annotated[bool, typer.Option("--browser", help="Act as Alice in a browser, with a real passkey.")] = False,
) -> None:
    """Run an end-to-end scenario on loopback: four agents, one payment, and requests that the broker rejects."""
    has_passed = asyncio.run(run_demo(browser=browser))
    raise typer.Exit(0 if has_passed else 1)
