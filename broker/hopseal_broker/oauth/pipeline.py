"""ASGI endpoints. Every agent request is authenticated, rate-limited and rendered here, outside its handler."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from hopseal_broker.broker import Broker
from hopseal_broker.errors import InvalidRequest, OAuthError, TemporarilyUnavailable, UseDpopNonce
from hopseal_broker.http import request_body
from hopseal_broker.oauth import client_authentication, dpop
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.unit_of_work import UnitOfWork
from hopseal_broker.observability import request_context
from hopseal_broker.rules.forms import Form
from hopseal_broker.rules.parameters import DeclaredForm
from hopseal_broker.store.engine.database import DatabaseUnavailable

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 1024


class Endpoint(ABC):
    """An ASGI application that responds with JSON, and renders `OAuthError` as RFC 6749 §5.2 specifies."""

    methods: ClassVar[tuple[str, ...]]
    status = 200

    def __init__(self, broker: Broker) -> None:
        self.broker = broker

    def build_headers(self) -> dict[str, str]:
        return {"Cache-Control": "no-store"}  # RFC 6749 §5.1

    def record_error(self, oauth_error: OAuthError) -> None:
        self.broker.error_recorder.record_error(oauth_error)

    @abstractmethod
    async def handle_request(self, http: Request) -> ResponseBody: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = self.build_headers()
        try:
            if scope["method"] not in self.methods:
                headers["Allow"] = ", ".join(self.methods)
                raise InvalidRequest(f"Use {self.methods[0]}.", status=405)
            try:
                body = await self.handle_request(Request(scope, receive))
                status = self.status
            except DatabaseUnavailable as error:
                raise TemporarilyUnavailable("The database is unavailable. Retry.") from error
        except OAuthError as oauth_error:
            self.record_error(oauth_error)
            body = oauth_error.build_body()
            status = oauth_error.status
            headers |= oauth_error.build_headers()
        except ClientDisconnect:
            return
        await JSONResponse(body, status, headers)(scope, receive, send)


class DocumentEndpoint(Endpoint):
    """Serves a public JSON document."""

    methods = ("GET", "HEAD")

    def __init__(self, broker: Broker, build_document: Callable[[], ResponseBody]) -> None:
        super().__init__(broker)
        self._build_document = build_document

    async def handle_request(self, http: Request) -> ResponseBody:
        return self._build_document()


class AgentEndpoint(Endpoint):
    """Serves an `EndpointDeclaration`."""

    methods = ("POST",)

    def __init__(self, broker: Broker, declaration: EndpointDeclaration) -> None:
        super().__init__(broker)
        self.declaration = declaration
        self.status = declaration.success_status
        self._url = broker.config.url(declaration.path)

    def build_headers(self) -> dict[str, str]:
        headers = super().build_headers()
        if self.declaration.proof != "ignored" and self.broker.config.dpop_nonces:
            headers["DPoP-Nonce"] = dpop.compute_current_nonce(self.broker.vault, now=time.time())
        return headers

    def record_error(self, oauth_error: OAuthError) -> None:
        super().record_error(oauth_error)
        if not self.declaration.is_declared_error(oauth_error):
            # The client still receives the error: a 500 would hide the outcome of its request.
            log.error(
                "Endpoint %s responded with an undeclared error: code %s, status %d, members %s.",
                self.declaration.path,
                oauth_error.code,
                oauth_error.status,
                sorted(oauth_error.members),
            )

    async def handle_request(self, http: Request) -> ResponseBody:
        context = request_context.get_request_context()
        try:
            return await self._authenticate_and_dispatch(http, context)
        except OAuthError as oauth_error:
            limits = self.broker.limits
            config = self.broker.config
            # A third party can replay an assertion, so a 401 does not count against the agent that signed it.
            if context.agent and oauth_error.status == 401:
                limits.refund_agent(context.agent, per_second=config.agent_rate)
            # Checked only after authentication fails, so that a flood cannot lock out an agent at the same address.
            if context.agent is None or oauth_error.status == 401:
                limits.check_address_rate(context.address, per_second=config.address_rate)
            raise

    async def _authenticate_and_dispatch(self, http: Request, context: request_context.RequestContext) -> ResponseBody:
        broker = self.broker
        form = await _read_form(http)
        now = time.time()
        agent_id, assertion = await client_authentication.authenticate_client(broker, form, now=now)
        context.agent = agent_id
        broker.limits.check_agent_rate(agent_id, per_second=broker.config.agent_rate)
        unit_of_work = UnitOfWork(broker, agent_id, assertion)
        try:
            thumbprint = self._verify_proof(http, unit_of_work, now=now)
            request = AgentRequest(
                broker=broker,
                http=http,
                form=DeclaredForm(form, self.declaration.parameters),
                now=now,
                agent_id=agent_id,
                thumbprint=thumbprint,
                allow_disabled_client=self.declaration.allow_disabled_client,
                unit_of_work=unit_of_work,
            )
            return await self.declaration.handler(request)
        finally:
            # A rejected request consumes its credentials too. For a replay, this error replaces the handler's result.
            await unit_of_work.consume_credentials()

    def _verify_proof(self, http: Request, unit_of_work: UnitOfWork, *, now: float) -> str:
        """Returns the thumbprint of the proof's key, or an empty string if the request needs no proof."""
        proof_mode = self.declaration.proof
        if proof_mode == "ignored" or (proof_mode == "optional" and "DPoP" not in http.headers):
            return ""
        try:
            thumbprint, credential = dpop.verify_request_proof(self.broker, http, url=self._url, now=now)
        except UseDpopNonce:
            unit_of_work.discard_credentials()  # Some clients retry the nonce challenge with the same assertion.
            raise
        unit_of_work.add_credential(credential)
        return thumbprint


async def _read_form(http: Request) -> Form:
    media_type = http.headers.get("Content-Type", "").partition(";")[0]
    if media_type.strip().lower() != "application/x-www-form-urlencoded":
        raise InvalidRequest("Send the parameters as application/x-www-form-urlencoded.")
    return Form(await request_body.read_body(http, limit=MAX_BODY_BYTES))
