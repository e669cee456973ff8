"""A cancellation survives a library that replaces or suppresses it."""

import asyncio

import pytest

from hopseal.cancellation import preserve_cancellation


@pytest.mark.parametrize("replacement", [KeyError("duplicate"), None])
async def test_a_replaced_cancellation_is_raised_again(replacement):
    async def run_statement():
        with preserve_cancellation():
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                if replacement:
                    raise replacement from None

    task = asyncio.create_task(run_statement())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_timeout_inside_the_block_is_not_a_cancellation():
    with pytest.raises(TimeoutError), preserve_cancellation():
        async with asyncio.timeout(0):
            await asyncio.Event().wait()
