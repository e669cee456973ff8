# ruff: noqa: S101
import pytest

import hopseal
from examples.tested_agent.shop import create_app
from hopseal_broker.testing.kit import Kit

pytest_plugins = ["hopseal_broker.testing.fixtures"]
pytestmark = pytest.mark.asyncio


async def test_an_approved_order_is_paid(hopseal_kit: Kit) -> None:
    await hopseal_kit.host(create_app)
    alice = await hopseal_kit.user("alice")
    task = await alice.send("One book")
    await alice.approve(task)
    assert (await task.result()).text == "Paid 18.00 EUR."


async def test_a_denied_order_is_not_paid(hopseal_kit: Kit) -> None:
    await hopseal_kit.host(create_app)
    alice = await hopseal_kit.user("alice")
    task = await alice.send("One book")
    await alice.deny(task)
    with pytest.raises(hopseal.NotApproved):
        await task.result()
    assert not task.receipts


async def test_users_are_isolated(hopseal_kit: Kit) -> None:
    await hopseal_kit.host(create_app)
    await hopseal_kit.assert_isolated("One book")
