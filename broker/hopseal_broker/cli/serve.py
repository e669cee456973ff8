"""`hopseal serve`."""

import os
import signal
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Annotated
from urllib.parse import urlsplit

import typer

from hopseal_broker.cli.options import DEFAULT_CONFIG, ConfigFile
lazy from hopseal_broker import config
lazy from hopseal_broker.broker import Broker
lazy from hopseal_broker.observability import metrics
lazy from hopseal_broker.server import process

_DEFAULT_PORT = 8400  # An issuer without a port is served by a proxy in front of the broker.


def serve_broker(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default the issuer's, or 8400.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=64, help="The number of worker processes.")] = 1,
    metrics_host: Annotated[str, typer.Option(help="The address that Prometheus scrapes.")] = "127.0.0.1",
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Enables metrics on this port.")] = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Migrate the database and run the broker."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The server installs its reload handler later.
    with ExitStack() as stack:
        if metrics_port and workers > 1:
            # prometheus_client reads this variable on import, so it must be set before any lazy import is resolved.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(TemporaryDirectory(prefix="hopseal-metrics-"))
        config_text = config.read_config_text(config_file)
        # A wrong secret or database fails once here, instead of in each worker.
        broker = Broker(config.parse(config_text, config_file))
        if metrics_port:
            metrics.serve_metrics(broker.store.database, host=metrics_host, port=metrics_port)
        port = port or urlsplit(broker.config.issuer).port or _DEFAULT_PORT
        process.run_server(broker, config_file.absolute(), config_text, host=host, port=port, workers=workers)
