"""The authorization endpoint (RFC 6749 §4.1): a user allows an app to start a chain for them."""

import secrets
import time
from dataclasses import replace
from urllib.parse import parse_qs, urlencode, urlsplit

from fastapi import APIRouter, Response
from starlette.responses import RedirectResponse

from hopseal.wire.jose import compute_digest
from hopseal_broker.errors import AccessDenied, OAuthError
from hopseal_broker.pages.authentication.sessions import SessionRequired
from hopseal_broker.pages.consent_choices import CHOICES_PARAMETER, ConsentChoices
from hopseal_broker.pages.context import PageContext, PageContextDependency
from hopseal_broker.rules import authorization_request, downscoping
from hopseal_broker.rules.forms import Form
from hopseal_broker.store.models import UserSession
from hopseal_broker.store.oauth import authorization_codes, consents, pushed_requests

router = APIRouter()

_CODE_PURPOSE = "authorization code"  # An HKDF input: changing it makes stored ciphertext unreadable.
# RFC 6749 §3.1: any other parameter is ignored, so it must not turn a decided request into a new one.
_IDENTIFYING_PARAMETERS = {
    *("client_id", "redirect_uri", "state", "nonce", "code_challenge", "dpop_jkt"),
    *("scope", "resource", "audience", "authorization_details"),
}
_ACCESS_DENIED = AccessDenied("The user denied it.").build_body()


class RequestReference:
    """The query that identifies an authorization request: its parameters, or its request_uri."""

    def __init__(self, page_context: PageContext) -> None:
        self.parameters = Form(page_context.request.scope["query_string"])
        self.saved_choices = self.parameters.pop(CHOICES_PARAMETER, None)
        self.request_uri = self.parameters.get("request_uri")
        self.query = urlencode(self.parameters)
        self.page_path = f"/authorize?{self.query}"

    def compute_digest(self, principal: str) -> str:
        """Identifies the request. It covers `principal`, so that no user can see or preempt another's decision."""
        names = ("client_id", "request_uri") if self.request_uri else _IDENTIFYING_PARAMETERS
        identity = [(name, value) for name, value in sorted(self.parameters.items()) if name in names]
        return compute_digest(urlencode([("principal", principal), *identity]))

    async def load_parameters(self, page_context: PageContext) -> Form:
        parameters = self.parameters
        if self.request_uri:
            client_id = parameters.get("client_id")
            parameters = await page_context.store.read(
                pushed_requests.get_parameters, self.request_uri, client_id=client_id, now=time.time()
            )
        # RFC 6749 §4.1.2.1: no error may redirect until redirect_uri is validated.
        authorization_request.validate_redirect_uri(page_context.config, parameters)
        return parameters


class Consent:
    """A valid authorization request. It is validated again each time that it is shown or decided."""

    def __init__(self, page_context: PageContext, reference: RequestReference, parameters: Form) -> None:
        self.page_context = page_context
        self.reference = reference
        self.parameters = parameters
        self.request = authorization_request.parse_authorization_request(page_context.config, parameters)
        # The app's first hop requires at least one of these scopes.
        self.usable_scopes = self.request.scopes
        if self.request.target:
            edge_scopes = downscoping.get_edge_scopes(page_context.config, self.request.starter, self.request.target)
            if edge_scopes is not None:
                self.usable_scopes = self.request.scopes & edge_scopes

    def render_initial_form(self) -> Response:
        if saved_choices := self.reference.saved_choices:
            return self._render_form(ConsentChoices.parse_form(saved_choices, self.request.scopes), is_restored=True)
        return self._render_form(ConsentChoices(self.request.scopes))

    def redirect_to_form(self, choices: ConsentChoices) -> Response:
        return self.page_context.redirect(
            f"{self.reference.page_path}&{urlencode({CHOICES_PARAMETER: choices.encode_form()})}"
        )

    async def deny_request(self, session: UserSession) -> Response:
        is_denied = await self.page_context.store.write(
            consents.deny_request,
            self.reference.compute_digest(session.principal),
            request_uri=self.reference.request_uri,
            session=session,
            now=time.time(),
        )
        if not is_denied:
            return self.page_context.redirect(self.reference.page_path)
        return _redirect_to_app(self.page_context, self.parameters, _ACCESS_DENIED)

    async def allow_request(self, session: UserSession, choices: ConsentChoices) -> Response:
        page_context = self.page_context
        vault = page_context.broker.vault
        now = time.time()
        try:
            budget = choices.resolve_budget(self.request.budget, page_context.renderer.amount_format)
        except ValueError as error:
            return self._render_form(choices, budget_error=str(error))
        if self.usable_scopes and not choices.scopes & self.usable_scopes:
            return self._render_form(choices, lacks_scope=True)
        code = secrets.token_urlsafe(32)
        request_digest = self.reference.compute_digest(session.principal)
        submitted = authorization_codes.build_code_row(
            code,
            replace(self.request, budget=budget, scopes=choices.scopes),
            encrypted_code=vault.encrypt(_CODE_PURPOSE, code.encode()),
            request_digest=request_digest,
            session=session,
            now=now,
        )
        try:
            stored = await page_context.store.write(
                consents.allow_request,
                request_digest,
                submitted,
                request_uri=self.reference.request_uri,
                session=session,
                now=now,
            )
        except OAuthError as error:
            if error.code != "signed_out":
                raise
            return self.redirect_to_form(choices)
        # A used code has no ciphertext. Sending it again would make the app reuse it, which revokes its chain.
        if stored.encrypted_code is None or not authorization_codes.is_same_consent(stored, submitted):
            return page_context.redirect(self.reference.page_path)
        code = vault.decrypt(_CODE_PURPOSE, stored.encrypted_code).decode()
        return _redirect_to_app(page_context, self.parameters, {"code": code})

    def _render_form(
        self,
        choices: ConsentChoices,
        *,
        budget_error: str | None = None,
        lacks_scope: bool = False,
        is_restored: bool = False,
    ) -> Response:
        config = self.page_context.config
        return self.page_context.render_page(
            "consent",
            status=400 if lacks_scope or budget_error else 200,
            back=self.reference.page_path,
            action=f"/consent?{self.reference.query}",
            app=config.get_agent_name(self.request.starter),
            app_host=urlsplit(self.request.redirect_uri).netloc,
            chain_seconds=config.get_chain_seconds(self.request.starter),
            scope_descriptions={
                scope: description for scope, description in config.scopes.items() if scope in self.request.scopes
            },
            selected_scopes=choices.scopes,
            usable_scopes=self.usable_scopes,
            lacks_scope=lacks_scope,
            budget=self.request.budget,
            budget_text=choices.budget_text,
            budget_error=budget_error,
            is_restored=is_restored,
        )


@router.get("/authorize")
async def authorize(page_context: PageContextDependency) -> Response:
    reference = RequestReference(page_context)
    session = await page_context.sessions.load_session()
    # Before validation, because a chain outlives its request_uri.
    if allowed := await _find_allowed_request(page_context, reference, session):
        return _render_allowed_page(page_context, reference, allowed)
    parameters = await reference.load_parameters(page_context)
    try:
        consent = Consent(page_context, reference, parameters)
    except OAuthError as error:
        return _redirect_to_app(page_context, parameters, error.build_body())
    if session is None:
        raise SessionRequired
    if reference.request_uri:
        await page_context.store.read(pushed_requests.require_undecided, reference.request_uri)
    return consent.render_initial_form()


@router.post("/consent")
async def submit_decision(page_context: PageContextDependency) -> Response:
    reference = RequestReference(page_context)
    body = (await page_context.read_body()).decode("latin-1")
    fields = parse_qs(body, keep_blank_values=True)
    session = await page_context.sessions.load_session()
    decision = fields.get("decision")
    # The user may have signed out, or another signed in, since the form was rendered.
    if session and fields.get("principal") != [session.principal]:
        session = None
    if session and decision == ["stop"]:
        request_digest = reference.compute_digest(session.principal)
        chain_id = await page_context.store.write(
            consents.revoke_consent, request_digest, by=session.principal, now=time.time()
        )
        if chain_id:
            return page_context.redirect(f"/account?stopped={chain_id}")
    try:
        parameters = await reference.load_parameters(page_context)
    except OAuthError:
        if await _find_allowed_request(page_context, reference, session):
            return page_context.redirect(reference.page_path)
        raise
    try:
        consent = Consent(page_context, reference, parameters)
    except OAuthError as error:
        return _redirect_to_app(page_context, parameters, error.build_body())
    choices = ConsentChoices.parse_form(body, consent.request.scopes)
    if session is None:
        has_choices = decision in (["allow"], ["deny"])
        return consent.redirect_to_form(choices) if has_choices else page_context.redirect(reference.page_path)
    if decision == ["allow"]:
        return await consent.allow_request(session, choices)
    return await consent.deny_request(session)


async def _find_allowed_request(
    page_context: PageContext, reference: RequestReference, session: UserSession | None
) -> consents.AllowedRequest | None:
    if session is None:
        return None
    request_digest = reference.compute_digest(session.principal)
    allowed: consents.AllowedRequest | None = await page_context.store.read(
        consents.find_allowed_request, request_digest, now=time.time()
    )
    return allowed


def _render_allowed_page(
    page_context: PageContext, reference: RequestReference, allowed: consents.AllowedRequest
) -> Response:
    callback = urlsplit(allowed.code.redirect_uri)
    return page_context.render_page(
        "consent_allowed",
        back=reference.page_path,
        action=f"/consent?{reference.query}",
        app=page_context.config.get_agent_name(allowed.code.starter),
        app_url=f"{callback.scheme}://{callback.netloc}/" if callback.scheme in ("http", "https") else None,
        scopes=allowed.code.scope.split(),
        budget=allowed.code.parsed_budget,
        has_started=allowed.code.chain_id is not None,
        has_ended=allowed.has_ended,
    )


def _redirect_to_app(page_context: PageContext, parameters: Form, response_parameters: dict[str, str]) -> Response:
    """Redirects with 303, so that the POST is not repeated (RFC 9700 §4.12), and adds `iss` (RFC 9207)."""
    uri = authorization_request.validate_redirect_uri(page_context.config, parameters)
    state = {"state": parameters["state"]} if "state" in parameters else {}
    query = urlencode({**response_parameters, **state, "iss": page_context.config.issuer})
    separator = "&" if "?" in uri else "?"
    return RedirectResponse(f"{uri}{separator}{query}", 303)
