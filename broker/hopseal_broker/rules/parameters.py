"""Declared request parameters. The broker enforces each declaration, and the OpenAPI generator publishes it."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, overload

from hopseal.wire.display_text import validate_display_text
from hopseal_broker.errors import InvalidAuthorizationDetails, InvalidRequest, OAuthError
from hopseal_broker.rules import authorization_details
from hopseal_broker.rules.forms import Form

# `Parameter` validates display_text and printable. The code that parses or looks up the value validates the others.
type ParameterFormat = Literal["text", "display_text", "printable", "url", "agent_id", "jwt", "details", "budget"]


class UndeclaredParameterError(Exception):
    """A programming error: a handler read a parameter that its endpoint or grant does not declare."""


@dataclass(frozen=True, slots=True)
class Parameter:
    """The declaration of one form or query parameter.

    Attributes:
        description: The parameter's description in the OpenAPI document.
        is_forbidden: True for a parameter that an RFC defines and that the broker rejects instead of ignoring.
        pattern: A regular expression that the whole value must match.
        error_class: Raised for an invalid value.
        error_description: Replaces the generated description of that error. If it is set, a missing value raises
            the same error instead of `InvalidRequest`.
    """

    name: str
    description: str
    _: KW_ONLY
    is_required: bool = False
    is_forbidden: bool = False
    format: ParameterFormat = "text"
    max_length: int | None = None
    pattern: str | None = None
    choices: tuple[str, ...] = ()
    error_class: type[OAuthError] = InvalidRequest
    error_description: str | None = None

    def validate_value(self, value: str) -> None:
        """Raises `error_class` if `value` violates this declaration."""
        if self.is_forbidden:
            raise self._build_error(f"Send no {self.name} parameter. {self.description}")
        if self.choices and value not in self.choices:
            raise self._build_error(f"{self.name} must be {' or '.join(self.choices)}.")
        if self.pattern and not re.fullmatch(self.pattern, value):
            raise self._build_error(f"{self.name} must match {self.pattern}.")
        if self.format == "display_text":
            try:
                validate_display_text(value, self.name, limit=self.max_length or len(value))
            except ValueError as error:
                raise self._build_error(f"The {error}.") from None
        if self.max_length is not None and len(value) > self.max_length:
            raise self._build_error(f"{self.name} is longer than {self.max_length} characters.")
        if self.format == "printable" and not value.isprintable():
            raise self._build_error(f"{self.name} must contain only printable characters.")

    def _build_error(self, default_description: str) -> OAuthError:
        return self.error_class(self.error_description or default_description)


def index_by_name(*parameters: Parameter) -> Mapping[str, Parameter]:
    return {parameter.name: parameter for parameter in parameters}


class DeclaredForm(Form):
    """A form in which only declared parameters can be read.

    A value is validated when it is read, so the order of a handler's reads determines which error takes precedence.
    """

    def __init__(self, values: Mapping[str, str], parameters: Mapping[str, Parameter]) -> None:
        self.update(values)
        self._parameters = parameters

    def __contains__(self, name: object) -> bool:
        self._get_parameter(str(name))
        return super().__contains__(name)

    def __getitem__(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            return self.__missing__(name)
        return value

    def __missing__(self, name: str) -> str:
        parameter = self._parameters[name]
        if parameter.error_description:
            raise parameter.error_class(parameter.error_description)
        return super().__missing__(name)

    @overload
    def get(self, name: str, default: None = None, /) -> str | None: ...
    @overload
    def get[T](self, name: str, default: T, /) -> str | T: ...
    def get(self, name: str, default: Any = None, /) -> Any:
        parameter = self._get_parameter(name)
        value = super().get(name)
        if value is None:
            return default
        parameter.validate_value(value)
        return value

    def validate_parameters(self, *names: str) -> None:
        """Validates parameters whose values the handler does not use, such as forbidden ones."""
        for name in names:
            if self.get(name) is None and self._parameters[name].is_required:
                self.__missing__(name)

    def _get_parameter(self, name: str) -> Parameter:
        try:
            return self._parameters[name]
        except KeyError:
            raise UndeclaredParameterError(f"The parameter {name} is not declared for this request.") from None


RESOURCE = Parameter(
    "resource", "The callee's registered URL, matched exactly. A hop requires resource or audience.", format="url"
)
AUDIENCE = Parameter("audience", "The callee's agent ID.", format="agent_id")
BUDGET = Parameter(
    "authorization_details",
    "When a chain starts: a JSON array of one budget.",
    format="budget",
    max_length=authorization_details.MAX_LENGTH,
    error_class=InvalidAuthorizationDetails,
)
