"""The pytest plugin. Enable it with `pytest_plugins = ["hopseal_broker.testing.fixtures"]`.

No other module may import this one, because pytest is not a dependency of the broker.
"""

from collections.abc import AsyncIterator
from typing import Any

import pytest
import pytest_asyncio

from hopseal_broker.testing.kit import Kit


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "hopseal(agents, scopes, **settings): arguments for the hopseal_kit fixture")


@pytest_asyncio.fixture
async def hopseal_kit(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[Kit]:
    """A running `Kit` with its own database. `@pytest.mark.hopseal(...)` supplies its keyword arguments."""
    settings: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("hopseal"))):
        settings |= marker.kwargs
    async with Kit(tmp_path_factory.mktemp("hopseal"), **settings) as kit:
        yield kit
