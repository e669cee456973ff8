"""Accessibility checks with axe-core, in the light and dark color schemes."""

import os
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.interop.openid_client import PACKAGE

AXE_SCRIPT = PACKAGE / "node_modules" / "axe-core" / "axe.min.js"
SCREENSHOT_DIRECTORY = os.environ.get("SCREENSHOTS")  # If set, a screenshot of each checked page is saved there.
LIST_VIOLATIONS_SCRIPT = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter((violation) => ["serious", "critical"].includes(violation.impact))
    .map((violation) => `${violation.id}: ${violation.nodes.map((node) => node.html)}`)"""


@pytest.fixture
async def check(page):
    if not AXE_SCRIPT.is_file():
        pytest.skip("axe-core is not installed: run `npm install --prefix examples/javascript`")
    await page.add_init_script(path=AXE_SCRIPT)  # Injected through DevTools, so the CSP stays enforced.

    async def check_page(name, text):
        await expect(page.get_by_text(text).first).to_be_visible()
        await page.wait_for_load_state()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            if SCREENSHOT_DIRECTORY:
                await page.screenshot(
                    path=Path(SCREENSHOT_DIRECTORY, f"{name}-{scheme}.png"), full_page=True, caret="initial"
                )
            assert await page.evaluate(LIST_VIOLATIONS_SCRIPT) == [], (name, scheme)
        assert await page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"], name

    return check_page
