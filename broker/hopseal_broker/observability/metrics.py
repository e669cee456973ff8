"""Prometheus metrics. No label contains a user, an agent or a value from a request."""

import logging
import os
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, multiprocess, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hopseal_broker.errors import OperatorError
from hopseal_broker.store.audit import reports
from hopseal_broker.store.engine.database import Database, DatabaseUnavailable

log = logging.getLogger(__name__)

_REGISTRY = CollectorRegistry()

HOPS = Counter("hopseal_hops", "Hops issued.", registry=_REGISTRY)
REJECTIONS = Counter("hopseal_refusals", "Requests rejected.", ["error", "reason"], registry=_REGISTRY)
PUSH_FAILURES = Counter("hopseal_push_failures", "Failed push delivery attempts.", ["channel"], registry=_REGISTRY)
LATENCY = Histogram(
    "hopseal_request_seconds",
    "Request duration, excluding long polls and streams.",
    ["endpoint"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
    registry=_REGISTRY,
)


class _ApprovalCollector(Collector):
    """Counts approvals in the database, because expiry is not an event that a worker could count."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("hopseal_approvals", "Stored approvals, across all replicas.", labels=["outcome"])
        try:
            with self._database.open_connection() as connection:
                for outcome, count in reports.count_approvals_by_state(connection, now=time.time()).items():
                    family.add_metric([outcome], count)
        except DatabaseUnavailable as error:
            log.warning("Could not count the approvals: %s", error)
        yield family


def serve_metrics(database: Database, *, host: str, port: int) -> None:
    """Serves the metrics from a thread of the supervisor process. Raises OperatorError if it cannot listen."""
    registry = _REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    registry.register(_ApprovalCollector(database))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise OperatorError(f"Cannot serve metrics on {host} port {port}: {error.strerror}.") from None
