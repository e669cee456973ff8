"""Waits for a condition without depending on the machine's speed."""

import asyncio


async def wait_until(condition, *, timeout=30):
    async with asyncio.timeout(timeout):
        while not await condition():
            await asyncio.sleep(0.02)
