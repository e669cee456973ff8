"""Assembles the pages' FastAPI application."""

from fastapi import FastAPI

from hopseal_broker.broker import Broker
from hopseal_broker.pages import exception_handlers
from hopseal_broker.pages.middleware import PageMiddleware
from hopseal_broker.pages.rendering.environment import Templates
from hopseal_broker.pages.routes import (
    account,
    approvals,
    authorization,
    connections,
    devices,
    enrolment,
    first_passkey,
    inbox,
    oidc_login,
    passkeys,
    pwa,
    sessions,
    static_files,
)


def create_pages_app(broker: Broker) -> FastAPI:
    """Returns an app that expects request paths relative to the issuer's path."""
    # A redirect to add or drop a slash would be built from the request's Host.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=exception_handlers.HANDLERS)
    app.state.broker = broker
    app.state.templates = Templates(broker.config)
    app.state.oidc_clients = oidc_login.create_oidc_clients(broker)
    app.add_middleware(PageMiddleware, issuer=broker.config.issuer)
    for module in (
        enrolment,
        sessions,
        oidc_login,
        first_passkey,
        connections,
        authorization,
        inbox,
        approvals,
        account,
        passkeys,
        devices,
        pwa,
        static_files,
    ):
        app.include_router(module.router)
    return app
