"""Renders templates with the variables that depend on the request and its user."""

from collections.abc import Mapping
from functools import cached_property

from starlette.requests import Request
from starlette.responses import HTMLResponse

from hopseal_broker.config import Config
from hopseal_broker.pages.rendering.amount_format import AmountFormat, select_amount_format
from hopseal_broker.pages.rendering.environment import Templates
from hopseal_broker.pages.rendering.filters import format_user_name
from hopseal_broker.pages.return_urls import SESSION_ENDED_PARAMETER
from hopseal_broker.store.models import User


class PageRenderer:
    def __init__(self, request: Request, config: Config, templates: Templates) -> None:
        self._request = request
        self._config = config
        self._templates = templates

    @cached_property
    def amount_format(self) -> AmountFormat:
        return select_amount_format(self._request.headers.get("accept-language", ""))

    def render_fragment(self, name: str, user: User | None, values: Mapping[str, object]) -> str:
        user_name = format_user_name(user, self._config) if user else None
        return self._templates.render(name, amount_format=self.amount_format, user_name=user_name, **values)

    def render_page(
        self, name: str, user: User | None, values: Mapping[str, object], *, status: int, return_path: str
    ) -> HTMLResponse:
        """Renders a template that extends base.html."""
        layout_values = {
            "page": name,
            "return_path": return_path,
            "principal": user.principal if user else None,
            "session_ended": SESSION_ENDED_PARAMETER in self._request.query_params,
        }
        return HTMLResponse(self.render_fragment(name, user, {**values, **layout_values}), status)
