"""The test kit: a real broker on loopback, and simulated users with software passkeys."""

from hopseal_broker.testing.local_broker import LocalBroker
from hopseal_broker.testing.passkey import SoftwarePasskey
from hopseal_broker.testing.person import PageRequestRejected, Person

__all__ = ["LocalBroker", "PageRequestRejected", "Person", "SoftwarePasskey"]
