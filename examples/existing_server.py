"""An a2a-sdk server that keeps its own handler and routes, and adopts Hopseal in three steps."""

import contextlib
from collections.abc import AsyncIterator

from a2a.plugins import sequential
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount
from starlette.types import ASGIApp

import hopseal

PUBLIC_PATHS = ["/.well-known/agent-card.json"]


def before(agent: hopseal.Agent, executor: AgentExecutor) -> ASGIApp:
    """The original server, with no authentication."""
    card = _build_card(agent)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *_create_routes(handler)])


def with_middleware(agent: hopseal.Agent, executor: AgentExecutor) -> ASGIApp:
    """Step 1: the card is signed, every request needs a hop, and a task belongs to (principal, calling agent)."""
    card = _build_card(agent)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card, hopseal.a2a.card_modifier(agent)), *_create_routes(handler)]
    return hopseal.Middleware(Starlette(routes=routes), agent, public=PUBLIC_PATHS)


def with_wrapper(agent: hopseal.Agent, executor: AgentExecutor) -> ASGIApp:
    """Step 2: `hopseal.caller()` lasts as long as `execute`, and an approval pauses the task."""
    return with_middleware(agent, hopseal.a2a.Executor(executor))


def with_plugin(agent: hopseal.Agent, executor: AgentExecutor) -> ASGIApp:
    """Step 3: contexts have owners, a message runs once, pauses time out, and webhook URLs are validated."""
    card, store, push_config_store = _build_card(agent), InMemoryTaskStore(), InMemoryPushNotificationConfigStore()
    card.capabilities.push_notifications = True
    wrapped = hopseal.a2a.Executor(executor)
    plugin = hopseal.a2a.Plugin(agent, wrapped, store, push_config_store)
    handler = DefaultRequestHandler(
        wrapped,
        store,
        card,
        push_config_store=push_config_store,
        push_sender=plugin.webhooks,
        plugins=sequential(plugin),
    )

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        plugin.start()
        yield
        await handler.aclose()
        await plugin.aclose()

    routes = [*create_agent_card_routes(card, hopseal.a2a.card_modifier(agent)), *_create_routes(handler)]
    return hopseal.Middleware(
        Starlette(routes=routes, lifespan=lifespan), agent, public=PUBLIC_PATHS, memory=plugin.memory
    )


def _build_card(agent: hopseal.Agent) -> AgentCard:
    return AgentCard(
        name="Existing",
        description="An agent that was written before Hopseal.",
        version="1.0.0",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[
            AgentInterface(url=f"{agent.url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"),
            AgentInterface(url=f"{agent.url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
        ],
    )


def _create_routes(handler: DefaultRequestHandler) -> list[BaseRoute]:
    return [*create_jsonrpc_routes(handler, "/rpc"), Mount("/rest", routes=create_rest_routes(handler))]
