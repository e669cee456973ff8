"""Form-encoded parameters, from a body or a query (RFC 6749 §3.1 and §3.2)."""

from urllib.parse import parse_qsl

from hopseal_broker.errors import InvalidRequest, InvalidTarget, sanitize_for_message

MAX_PARAMETERS = 64


class Form(dict[str, str]):
    """Parsed parameters. An empty value counts as omitted, and indexing a missing name raises `InvalidRequest`."""

    def __init__(self, encoded: bytes) -> None:
        try:
            pairs = parse_qsl(encoded.decode(), errors="strict", max_num_fields=MAX_PARAMETERS)
        except ValueError:
            raise InvalidRequest(f"Send at most {MAX_PARAMETERS} form parameters, in UTF-8.") from None
        for name, value in pairs:
            if name in self:
                error_class = InvalidTarget if name in ("resource", "audience") else InvalidRequest
                raise error_class(f"The parameter {sanitize_for_message(name)} was sent more than once.")
            self[name] = value

    def __missing__(self, name: str) -> str:
        raise InvalidRequest(f"The parameter {name} is missing.")
