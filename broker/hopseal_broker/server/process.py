"""Runs the broker in one or several worker processes, and handles their signals."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn
from uvicorn.supervisors import Multiprocess

from hopseal_broker import config
from hopseal_broker.broker import Broker
from hopseal_broker.errors import OperatorError
from hopseal_broker.observability import log_format
from hopseal_broker.server.app import App
from hopseal_broker.server.http_protocol import BoundedProtocol
from hopseal_broker.store.audit import entries
from hopseal_broker.store.engine.database import DatabaseUnavailable

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 65_536
_RELOAD_FAILED_MESSAGE = "Reload failed; the previous config remains active. %s"
_CONFIG_VERSION_PURPOSE = "config"  # An HKDF input: changing it changes every config's recorded version.


class _Supervisor(Multiprocess):
    def __init__(self, options: uvicorn.Config, broker: Broker, config_path: Path) -> None:
        super().__init__(options, sockets=[options.bind_socket()])
        self._broker = broker
        self._config_path = config_path

    def handle_hup(self) -> None:
        """Forwards SIGHUP to the workers. uvicorn's default restarts them, which drops long polls and connections."""
        try:
            config_text = config.read_config_text(self._config_path)
            self._broker.require_reloadable(config.parse(config_text, self._config_path))
        except OperatorError as error:
            log.error(_RELOAD_FAILED_MESSAGE, error)
            return
        # A replacement worker starts with the last valid config, whatever the file contains by then.
        self.config.app = partial(_create_worker_app, self._config_path, config_text)
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                if process.pid:
                    os.kill(process.pid, signal.SIGHUP)


def run_server(broker: Broker, config_path: Path, config_text: str, *, host: str, port: int, workers: int) -> None:
    """Serves until SIGINT or SIGTERM. `broker` was built from `config_text`, which was read from `config_path`."""
    _require_free_port(host, port)
    _raise_open_file_limit()
    if workers > 1:
        app_factory = partial(_create_worker_app, config_path, config_text)
    else:
        app_factory = partial(_create_app, broker, config_path, config_text)
    options = uvicorn.Config(
        app_factory,
        factory=True,
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        http=BoundedProtocol,
        ws="none",
        forwarded_allow_ips=list(broker.config.trusted_proxies),
        log_config=log_format.CONFIG,
        access_log=False,  # A URL can contain an invite token.
        server_header=False,
        timeout_keep_alive=broker.config.keep_alive_seconds,
        timeout_graceful_shutdown=15,
        timeout_worker_healthcheck=30,  # A worker responds slowly while it loads a large config.
    )
    # After draining, uvicorn raises the signal again. SystemExit gives status 0 and lets cleanup code run.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _exit_on_signal)
    if workers > 1:
        _Supervisor(options, broker, config_path).run()
    else:
        uvicorn.Server(options).run()


def _require_free_port(host: str, port: int) -> None:
    """Raises OperatorError with a hint. uvicorn would fail only after startup, and without one."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        hint = "Pass a --host that is a local address, and a --port that this user may bind"
        if error.errno == errno.EADDRINUSE:
            hint = "Stop the process that uses the port, or pass another --port and route the issuer's URL to it"
        raise OperatorError(f"Cannot listen on {host} port {port}: {error.strerror}. {hint}.") from None


def _exit_on_signal(_number: int, _frame: FrameType | None) -> None:
    raise SystemExit


def _raise_open_file_limit() -> None:
    """Each long poll uses a file descriptor, and the usual soft limit is 1024."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, MAX_OPEN_FILES)), hard_limit))


def _create_worker_app(config_path: Path, config_text: str) -> App:
    try:
        return _create_app(Broker(config.parse(config_text, config_path)), config_path, config_text)
    except OperatorError as error:
        log.error("A worker could not start, and will be restarted. %s", error)
        raise SystemExit(1) from None


def _create_app(broker: Broker, config_path: Path, config_text: str) -> App:
    app = App(broker)
    reload_requested = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        _drain_on_signal(signal_number, app.broker)
    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_requested.set)
    broker.background_tasks.start_task(_run_reload_loop(app, config_path, config_text, reload_requested), name="reload")
    gc.freeze()  # Objects created during startup are long-lived, so collections can skip them.
    gc.set_threshold(20_000)  # Requests in flight hold thousands of objects, and make almost no cycles.
    return app


async def _run_reload_loop(app: App, config_path: Path, config_text: str, reload_requested: asyncio.Event) -> None:
    await _record_config_version(app.broker, config_text, f"Serving {app.broker.config.issuer}")
    while await reload_requested.wait():
        reload_requested.clear()
        try:
            config_text = config.read_config_text(config_path)
            new_config = await asyncio.to_thread(config.parse, config_text, config_path)
            app.use_broker(app.broker.with_config(new_config))
        except OperatorError as error:
            log.error(_RELOAD_FAILED_MESSAGE, error)
        else:
            _release_previous_config()
            await _record_config_version(app.broker, config_text, f"Reloaded {config_path}")


def _release_previous_config() -> None:
    """Collects the replaced app's reference cycles, which the raised GC threshold would retain for hours."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


async def _record_config_version(broker: Broker, config_text: str, message: str) -> None:
    logging.getLogger("hopseal_broker").setLevel(broker.config.log_level.upper())
    thumbprints = [key.thumbprint for key_set in broker.config.agent_keys.values() for key in key_set.keys]
    try:
        # An unkeyed digest would let a reader of the audit log test guesses of a password in the file.
        version = broker.vault.compute_tag(_CONFIG_VERSION_PURPOSE, " ".join([config_text, *thumbprints]))[:16]
        await broker.store.write(entries.record_config_version, version, now=time.time())
    except DatabaseUnavailable as error:
        log.warning("Could not record the config version: %s", error)
    log.info("%s", message)


def _drain_on_signal(signal_number: signal.Signals, broker: Broker) -> None:
    """Ends long polls on the signal, because uvicorn waits for open requests before it starts the app's shutdown."""
    uvicorn_handler = signal.getsignal(signal_number)

    def handle_signal(number: int, frame: FrameType | None) -> None:
        asyncio.get_running_loop().call_soon_threadsafe(broker.store.watchers.drain)
        if callable(uvicorn_handler):
            uvicorn_handler(number, frame)

    signal.signal(signal_number, handle_signal)
