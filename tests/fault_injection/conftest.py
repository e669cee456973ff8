import pytest

from tests.fault_injection.replicas import Replicas

# Importing the fixture creates a second cluster, so crash recovery here never replays other tests' databases.
from tests.support.postgres import postgres  # noqa: F401


@pytest.fixture
def cluster(request, database):
    """The PostgreSQL cluster, or None on SQLite."""
    return request.getfixturevalue("postgres") if database.startswith("postgresql") else None


@pytest.fixture
def replicas(broker):
    with Replicas(broker.config_file) as replicas:
        yield replicas
