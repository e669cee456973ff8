"""Fuzzes Hopseal's parsers: only the documented exception is raised, and serialized values round-trip.

The examples are the same in every run. FUZZ_EXAMPLES=5000 draws that many random examples.
"""

import contextlib
import copy
import json
import os
import time
import tomllib
from decimal import Decimal

import pytest
import rfc8785
import tomlkit
from babel import localedata
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from joserfc.jwk import ECKey, thumbprint

from hopseal.wire import authorization_details, dpop, money
from hopseal.wire.jose import InvalidToken, PrivateKey
from hopseal_broker import config, files
from hopseal_broker.admin import config_checks
from hopseal_broker.config.source_map import SourceMap
from hopseal_broker.errors import OperatorError
from hopseal_broker.pages.rendering.amount_format import select_amount_format
from tests.support.sample_config import PAYMENT
from tests.support.signing import encode, sign

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzz_settings = settings(
    max_examples=EXAMPLES or 60,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

EDGE_CASE_STRINGS = [
    "",
    " ",
    "\0",
    "\n",
    "\u202e",
    "٣",
    "1e3",
    "x" * 5000,
    "[key]",
    "https://[",
    "https://a:99999",
    "/",
    "a\0b",
]
text = st.text(max_size=12) | st.sampled_from(EDGE_CASE_STRINGS)
any_text = text | st.text(st.characters(categories=["Cs", "Ll"]), max_size=3)
currencies = st.sampled_from(["EUR", "JPY", "KWD", "CLF"]) | st.sampled_from(sorted(money.EXPONENTS))
units = st.integers(1, 10**14 - 1)


def build_json_strategy(strings, *leaves):
    return st.recursive(
        st.one_of(strings, st.booleans(), st.integers(), st.floats(), *leaves),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
        max_leaves=4,
    )


def iter_locations(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_locations(value[key])


@st.composite
def mutate_sample(draw, samples, strings=any_text, values=build_json_strategy(any_text, st.none())):  # noqa: B008
    """Draws a valid sample with a few mutations, since random input rarely passes the first check."""
    value = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(0, 3))):
        if not (locations := list(iter_locations(value))):
            break
        container, key = locations[draw(st.integers(0, len(locations) - 1))]
        change = draw(st.sampled_from(["replace", "extend", "rename", "remove"]))
        if change == "remove":
            del container[key]
        elif change == "rename" and isinstance(container, dict):
            container[draw(strings)] = container.pop(key)
        elif change == "extend" and isinstance(container[key], str):
            container[key] += draw(strings)
        else:
            container[key] = draw(values)
    return value


DETAILS = [
    PAYMENT | {"description": "Two nights", "up_to": True},
    {"type": "action", "name": "Delete", "params": {"file": "a.txt"}},
    {"type": "scope", "scope": "b a"},
    {"type": "private_input", "fields": [{"name": "seat", "label": "Seat"}]},
    {"type": "account", "connection": "mail", "scope": "read"},
    {"type": "budget", "amount": "500", "currency": "EUR"},
]


@fuzz_settings
@given(mutate_sample(DETAILS))
def test_details_round_trip_or_raise_value_error(wire):
    parse = authorization_details.parse_budget if wire.get("type") == "budget" else authorization_details.parse_details
    try:
        parsed = parse(wire)
    except ValueError as error:
        assert type(error) is ValueError  # Not a codec's, whose message names no field.
        assert str(error).isprintable() and len(str(error)) < 200
    else:
        assert parse(json.loads(rfc8785.dumps(parsed.to_wire()))) == parsed


@fuzz_settings
@given(st.text("0123456789.,-+e_ ٣\n", max_size=20) | st.from_regex(r"[0-9]{1,15}(\.[0-9]{0,5})?"), currencies)
def test_accepted_amount_is_exact(amount, currency):
    try:
        parsed = money.parse_minor_units(amount, currency)
    except ValueError:
        return
    assert 0 < parsed < 2**63
    assert parsed == Decimal(amount).scaleb(money.EXPONENTS[currency])
    assert money.parse_minor_units(money.format_amount(parsed, currency), currency) == parsed


languages = st.sampled_from(sorted(localedata.locale_identifiers())).map(lambda name: name.replace("_", "-"))
headers = languages | st.lists(languages | any_text | st.sampled_from([",", ";q=", "0.5", "-", "und"])).map("".join)


@fuzz_settings
@given(headers, units, currencies, st.text("0123456789.,' ٣", max_size=8) | any_text)
def test_localized_amounts_round_trip(header, amount, currency, user_input):
    amount_format = select_amount_format(header)
    assert amount_format.parse_amount(amount_format.format_for_input(amount, currency), currency) == amount
    assert int("".join(filter(str.isdigit, amount_format.format_amount(amount, currency)))) == amount
    with contextlib.suppress(ValueError):
        minor_units = amount_format.parse_amount(user_input, currency)
        assert minor_units == Decimal(user_input.strip().replace(",", ".")).scaleb(money.EXPONENTS[currency])


KEY, SDK_KEY, URL = ECKey.generate_key(), PrivateKey.generate(), "https://broker.example/token"
PROOF = {
    "header": {"typ": "dpop+jwt", "alg": "ES256", "jwk": KEY.as_dict(private=False)},
    "claims": {"jti": "1", "htm": "POST", "htu": URL, "iat": 1000, "nonce": "n"},
}


@fuzz_settings
@given(mutate_sample([PROOF]), st.none() | st.tuples(st.integers(0, 600), any_text))
def test_mutated_proof_verifies_or_raises_invalid_token(parts, splice):
    header, claims = parts.get("header"), parts.get("claims")
    if isinstance(header, dict) and header.get("alg") == "ES256" and isinstance(claims, dict):
        proof = sign(KEY, header, claims)
    else:
        proof = f"{encode(header)}.{encode(claims)}.{encode(bytes(64))}"
    if splice:
        proof = proof[: splice[0]] + splice[1] + proof[splice[0] :]
    with contextlib.suppress(InvalidToken):
        verified = dpop.verify_proof(proof, method="POST", url=URL, now=1000)
        # RFC 7638 §3 hashes the members as they are written, so another encoding of a key has another thumbprint.
        assert (verified.thumbprint, claims["htm"]) == (thumbprint(header["jwk"]), "POST")
        assert 940 <= verified.issued_at <= 1010


@fuzz_settings
@given(st.lists(st.sampled_from(["/", ".", "..", "a", "%2e", "%2F", "%25", "%", "%41", "2", "e", "?q", "#f"])))
@example(["%", "%41", "e"])
def test_sdk_proof_verifies(pieces):
    url = f"https://Agent.example:443/{''.join(pieces)}"
    proof = dpop.make_proof(SDK_KEY, "GET", url, token="t")
    verified = dpop.verify_proof(proof, method="GET", url=url, now=time.time(), token="t")
    assert verified.thumbprint == SDK_KEY.public.thumbprint


ENDPOINTS = {"authorization_endpoint": "https://m.example/a", "token_endpoint": "https://m.example/t"}
CONFIG = {
    "issuer": "http://localhost:8400",
    "database": "postgresql://user:hunter2@db.example/hopseal",
    "secret_file": "hopseal.secret",
    "hop_seconds": 60,
    "trusted_proxies": ["10.0.0.0/8"],
    "scopes": {"pay": "Pay"},
    "providers": {"corp": {"issuer": "https://id.example", "client_id": "me", "client_secret": "hunter2"}},
    "connections": {"mail": {"name": "Mail", "client_id": "me", "scopes": {"read": "Read"}, **ENDPOINTS}},
    "notify": {"by_email": ["json://u:hunter2@h.example/{email}"], "people": {"local|a": ["json://h.example"]}},
    "agents": {
        "app": {"jwks_file": "key.json", "starts_from": {"corp": "app"}, "may_call": {"pay": ["pay"]}},
        "pay": {
            "url": "https://pay.example",
            "jwks_uri": "https://pay.example/jwks",
            "redirect_uris": ["https://pay.example/back"],
            "may_ask": {"payment": "pay"},
            "may_use": {"mail": ["read"]},
        },
    },
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("config")
    files.write_jwks(directory / "key.json", SDK_KEY)
    (directory / "hopseal.secret").write_text("x" * 43)
    return directory / "hopseal.toml"


@fuzz_settings
@given(values=mutate_sample([CONFIG], text, build_json_strategy(text, st.dates())))
@example(values=CONFIG | {"agents": {"[key]": 1}, "[key]": 1})
def test_config_values(path, values):
    source = tomlkit.dumps(values)
    try:
        parsed = config.parse(source, path, environment=False, also=config_checks.find_config_problems)
    except OperatorError as error:
        assert "hunter2" not in str(error) and "stand-in" not in str(error)
        assert all(problem.isprintable() for problem in getattr(error, "problems", ()))
    else:
        assert parsed.agents.keys() == values.get("agents", {}).keys()
        lines = SourceMap(source)
        assert all(name in lines.find_nearest_line(("agents", name)).text for name in parsed.agents)


@fuzz_settings
@given(
    offset=st.integers(0, 900),
    deleted_length=st.integers(0, 9),
    inserted_text=text | st.sampled_from([*"[]{}\"'=#.\\", "[" * 2000]),
)
def test_config_text(path, offset, deleted_length, inserted_text):
    source = tomlkit.dumps(CONFIG)
    source = source[:offset] + inserted_text + source[offset + deleted_length :]
    with contextlib.suppress(OperatorError):
        config.parse(source, path, environment=False)
        assert all(SourceMap(source).find_nearest_line((key,)) for key in tomllib.loads(source))
