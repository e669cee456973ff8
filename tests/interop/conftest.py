import shutil

import pytest

from tests.interop.openid_client import PACKAGE, OpenIdClient


@pytest.fixture(scope="session")
def node():
    if (executable := shutil.which("node")) is None:
        pytest.skip("Node.js is not installed: node is not on PATH")
    if not (PACKAGE / "node_modules" / "openid-client").is_dir():
        pytest.skip("The npm packages are not installed: run `npm install --prefix examples/javascript`")
    return executable


@pytest.fixture
async def openid_client(node, broker):
    async with OpenIdClient.launch(node, broker) as client:
        yield client
