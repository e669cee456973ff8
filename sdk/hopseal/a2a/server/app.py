"""Builds an A2A server with every guard enabled."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import product
from typing import Any
from urllib.parse import unquote, urlsplit

from a2a.plugins import Plugin as A2APlugin
from a2a.plugins import get_global, sequential
from a2a.server.agent_execution import AgentExecutor
from a2a.server.cluster.task_store import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.id_generator import IDGenerator
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    PushNotificationConfigStore,
    TaskStore,
)
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount

from hopseal.a2a.compatibility import (
    create_database_table,
    has_context_id_generator,
    has_custom_owner_resolver,
    suppress_event_stream_warning,
)
from hopseal.a2a.protocol.constants import BINDINGS
from hopseal.a2a.server.agent_card import SCHEME, card_modifier
from hopseal.a2a.server.cluster.push_config_store import FilePushConfigStore
from hopseal.a2a.server.cluster.task_store import RETENTION_SECONDS, FileTaskStore
from hopseal.a2a.server.executor import PAUSE_SECONDS, Executor
from hopseal.a2a.server.plugin import MAX_STREAMS, Plugin, find_database_state_store
from hopseal.a2a.server.quotas import Quotas
from hopseal.a2a.server.request_limits import RequestLimiter
from hopseal.client.agent import Agent
from hopseal.server.asgi import Receive, Scope, Send
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.middleware import Middleware, require_agent_url
from hopseal.server.state_file import StateFile
from hopseal.server.state_store import StateStore
from hopseal.wire import urls
from hopseal.wire.scopes import format_scope

CREATE_TABLE_TIMEOUT_SECONDS = 5


class AgentApp(Middleware):
    """The ASGI app that `serve` returns.

    Attributes:
        lifespan: An app that mounts this one passes it as its own `lifespan`, or enters it there. A mounted app gets no
            lifespan events, and needs them to resume tasks at start-up and to hand them over at shutdown.
    """

    lifespan: Callable[[object], contextlib.AbstractAsyncContextManager[None]]


def serve(
    agent: Agent,
    card: AgentCard,
    executor: AgentExecutor,
    *,
    scopes: Iterable[str] = (),
    resume: bool = False,
    task_store: TaskStore | VersionedTaskStore | None = None,
    plugins: A2APlugin | None = None,
    push_config_store: PushNotificationConfigStore | None = None,
    state_store: StateStore | None = None,
    quotas: Quotas | None = None,
    retention_seconds: float = RETENTION_SECONDS,
    context_id_generator: IDGenerator | None = None,
    pause_seconds: float = PAUSE_SECONDS,
    max_streams: int = MAX_STREAMS,
    max_body_bytes: int = 16 * 1024 * 1024,
    enable_v0_3_compat: bool = False,
    **options: Any,
) -> AgentApp:
    """Create the ASGI app of an A2A agent, with every guard enabled.

    Args:
        agent: This agent. It must have a URL.
        card: Its card. Without interfaces, it gets JSON-RPC and HTTP+JSON at the agent's URL.
        executor: An ordinary `AgentExecutor`. `hopseal.caller()` works inside its `execute`.
        scopes: Required for every operation, together with those that the card requires of the `hopseal` scheme.
        resume: Declares that `execute` may run again for the same message. After a restart or a crash, the next
            worker then continues each interrupted task, with its approvals and callees.
        task_store: The default is the agent's state file. Use a database store to run on several hosts.
        plugins: An a2a-sdk plugin or plugin manager, which runs after Hopseal's.
        push_config_store: The default is the state file, if the card offers push notifications.
        state_store: Stores the guards' state. The default is the database of `task_store`, or the state file.
        quotas: Limits on open tasks and stored bytes.
        retention_seconds: How long the state file retains a finished task.
        context_id_generator: Generates a `contextId` for a message that has none.
        pause_seconds: How long a task may wait for its caller's next message before it fails.
        max_streams: How many streams one (principal, calling agent) may have open at a worker.
        max_body_bytes: The largest request body.
        enable_v0_3_compat: Also serve A2A 0.3, under the same guards.
        options: Passed to a2a-sdk's `DefaultRequestHandler`.

    Raises:
        ValueError: An argument would disable a guard, or the card does not match the agent's URL.
        HopsealError: The state file cannot be opened.
    """
    url = require_agent_url(agent)
    base_path = unquote(urlsplit(url).path).rstrip("/")
    versions = ("1.0", "0.3") if enable_v0_3_compat else ("1.0",)
    card = _with_interfaces(card, url, versions)
    required_scopes = {*format_scope(scopes).split(), *_get_required_scopes(card)}
    if "push_sender" in options:
        raise ValueError("serve sends webhooks itself, to public addresses only. Drop push_sender.")
    if has_context_id_generator(options.get("request_context_builder")):
        raise ValueError(
            "serve assigns each contextId before request_context_builder runs. Pass context_id_generator to serve."
        )
    if has_custom_owner_resolver(task_store) or has_custom_owner_resolver(push_config_store):
        raise ValueError("Drop the store's owner_resolver: serve stores everything under (principal, calling agent).")
    if not retention_seconds >= 0:
        raise ValueError(f"retention_seconds must not be negative, but is {retention_seconds}.")
    open_state_file = functools.cache(lambda: StateFile(agent))  # An agent that supplies every store needs no file.
    store = task_store or FileTaskStore(open_state_file(), retention_seconds)
    config_store = push_config_store
    if config_store is None and card.capabilities.push_notifications:
        config_store = FilePushConfigStore(open_state_file())
    if extended := options.get("extended_agent_card"):
        author_modifier = options.get("extended_card_modifier")

        async def modify_extended_card(copy: AgentCard, context: ServerCallContext) -> AgentCard:
            modified_card = await author_modifier(copy, context) if author_modifier else copy
            return await card_modifier(agent, scopes=required_scopes, resume=resume)(modified_card)

        options |= {
            "extended_agent_card": _with_interfaces(extended, url, versions),
            "extended_card_modifier": modify_extended_card,
        }
    guarded_executor = Executor(executor, pause_seconds=pause_seconds, resume=resume)
    plugin = Plugin(
        agent,
        guarded_executor,
        store,
        config_store,
        max_streams=max_streams,
        quotas=quotas,
        state_store=state_store or find_database_state_store(store) or FileStateStore(open_state_file()),
        context_id_generator=context_id_generator,
        request_context_builder=options.get("request_context_builder"),
    )
    manager = plugin.task_observers = sequential(plugin, plugins or get_global())
    with suppress_event_stream_warning():
        handler = DefaultRequestHandler(
            guarded_executor,
            store,
            card,
            push_config_store=config_store,
            push_sender=plugin.webhooks,
            plugins=manager,
            **options,
        )

    def strip_base_path(path: str) -> str:
        """Return `path` relative to the agent's URL, whether or not a proxy has already removed that prefix."""
        return (path.removeprefix(base_path) if f"{path}/".startswith(f"{base_path}/") else path) or "/"

    routes: list[BaseRoute] = [
        *create_agent_card_routes(card, card_modifier(agent, scopes=required_scopes, resume=resume))
    ]
    mounts: list[Mount] = []
    for interface in card.supported_interfaces:
        path = strip_base_path(unquote(urlsplit(interface.url).path))
        if interface.protocol_binding == "JSONRPC":
            routes += create_jsonrpc_routes(handler, path, enable_v0_3_compat=enable_v0_3_compat)
        else:
            mounts.append(Mount(path, routes=create_rest_routes(handler, enable_v0_3_compat=enable_v0_3_compat)))

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        await _create_tables(store, config_store)
        plugin.start()
        yield
        await handler.aclose()
        await plugin.aclose()

    a2a_app = Starlette(routes=[*routes, *sorted(mounts, key=lambda mount: -len(mount.path))], lifespan=lifespan)

    limiter = RequestLimiter(a2a_app)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if "path" in scope:
            scope = {**scope, "path": strip_base_path(scope["path"]), "root_path": ""}
        if scope["type"] == "http":
            max_bytes = 0 if scope["path"] == AGENT_CARD_WELL_KNOWN_PATH else max_body_bytes  # A public route.
            await limiter.handle_request(scope, receive, send, max_bytes)
        else:
            await a2a_app(scope, receive, send)

    public = {AGENT_CARD_WELL_KNOWN_PATH, base_path + AGENT_CARD_WELL_KNOWN_PATH}
    agent_app = AgentApp(app, agent, scopes=required_scopes, public=public, memory=plugin.memory, sign_responses=False)
    agent_app.lifespan = lifespan
    return agent_app


async def _create_tables(*stores: object) -> None:
    """Workers that start together race to create a table. The loser's second attempt finds it."""
    for store in stores:
        for _ in range(2):
            with contextlib.suppress(Exception):  # If the database is down, the store's first use tries again.
                await asyncio.wait_for(create_database_table(store), CREATE_TABLE_TIMEOUT_SECONDS)
                break


def _with_interfaces(original: AgentCard, url: str, versions: Iterable[str]) -> AgentCard:
    card = AgentCard()
    card.CopyFrom(original)
    for version, binding in () if card.supported_interfaces else product(versions, BINDINGS):
        interface_url = url if binding == "JSONRPC" else url.rstrip("/")
        card.supported_interfaces.add(url=interface_url, protocol_binding=binding, protocol_version=version)
    for interface in card.supported_interfaces:
        if interface.protocol_binding not in BINDINGS:
            raise ValueError(f"The card's interface at {interface.url} is not JSONRPC or HTTP+JSON. Drop it.")
        if not urls.is_within(interface.url, url):
            raise ValueError(f"The card's interface at {interface.url} must be at or below the agent's URL, {url}.")
    return card


def _get_required_scopes(card: AgentCard) -> list[str]:
    requirements = card.security_requirements
    if len(requirements) > 1 or any(set(requirement.schemes) != {SCHEME} for requirement in requirements):
        raise ValueError(f"serve enforces one security requirement, of the scheme {SCHEME!r}. Drop the card's others.")
    return [scope for requirement in requirements for scope in requirement.schemes[SCHEME].list]
