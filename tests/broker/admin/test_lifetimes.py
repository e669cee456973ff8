"""`chain_seconds` and `approval_seconds` in the grants, the pages, `hopseal explain` and `hopseal config check`."""

import time

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from hopseal_broker import config
from hopseal_broker.admin.config_checks import find_config_warnings
from hopseal_broker.cli import app
from hopseal_broker.notifications import dispatcher
from hopseal_broker.pages.rendering.filters import format_countdown
from hopseal_broker.rules.policy import Agent
from tests.broker.pages.support import get_page_text
from tests.support.oauth_client import assert_success
from tests.support.signing import decode_claims

HOUR, DAY = 3600, 86400
CONFIG = """issuer = "http://localhost:8400"
{top_level}
scopes = {{ charge = "Charge" }}
[agents.app]
{app}
jwks_uri = "https://app.example/keys"
redirect_uris = ["https://app.example/callback"]
may_call = {{ pay = ["charge"] }}
[agents.pay]
{pay}
url = "https://pay.example"
jwks_uri = "https://pay.example/keys"
may_ask = {{ payment = "charge" }}
"""


def write_config(directory, **lines):
    config_file = directory / "hopseal.toml"
    config_file.write_text(CONFIG.format_map({"top_level": "", "app": "", "pay": ""} | lines))
    return config_file


@pytest.mark.parametrize(("boundary_value", "invalid_value"), [(60, 59), (30 * DAY, 30 * DAY + 1)])
def test_agent_chain_seconds_has_the_top_level_range(boundary_value, invalid_value):
    assert Agent(chain_seconds=boundary_value).chain_seconds == boundary_value
    with pytest.raises(ValidationError, match="chain_seconds"):
        Agent(chain_seconds=invalid_value)


@pytest.mark.broker(
    approval_seconds=7 * DAY,
    agents={
        "app": {"chain_seconds": 8 * DAY, "acts_alone": True},
        "travel": {"acts_alone": True},
        "payments": {"chain_seconds": 60},
    },
)
async def test_originating_client_sets_the_chain_lifetime_in_every_grant(oauth, alice):
    def get_lifetime(response):
        claims = decode_claims(assert_success(response)["refresh_token"])
        return claims["exp"] - claims["iat"]

    consent_url = oauth.build_authorize_url()
    assert "Up to 8 days" in await get_page_text(alice, consent_url)
    responses = [
        await oauth.exchange_code(await alice.allow(consent_url)),
        await oauth.start(),
        await oauth.call("app", "/token", grant_type="client_credentials", audience="travel"),
        await oauth.call("travel", "/token", grant_type="client_credentials", audience="booking"),
    ]
    assert [get_lifetime(response) for response in responses] == [8 * DAY, 8 * DAY, 8 * DAY, HOUR]

    requested_at = int(time.time())
    approval = await oauth.create_approval()
    assert decode_claims(approval["notice"])["exp"] >= requested_at + 7 * DAY
    assert "6 days 23 h left to answer" in await get_page_text(alice, approval["url"])


@pytest.mark.parametrize(
    ("lines", "expected_keys"),
    [
        ({}, []),
        ({"top_level": "approval_seconds = 3600"}, []),
        ({"top_level": "approval_seconds = 3601"}, ["approval_seconds"]),
        ({"top_level": "approval_seconds = 7200", "app": "chain_seconds = 7200"}, []),
        ({"app": "chain_seconds = 60"}, ["approval_seconds"]),
        (
            {"top_level": "approval_seconds = 7200", "pay": "chain_seconds = 7200"},
            ["agents.pay.chain_seconds", "approval_seconds"],
        ),
    ],
)
def test_config_check_warns_of_lifetimes_without_effect(tmp_path, lines, expected_keys):
    warnings = find_config_warnings(config.load(write_config(tmp_path, **lines)))
    assert [warning.partition(":")[0] for warning in warnings] == expected_keys


@pytest.mark.parametrize(
    ("lines", "chain_seconds", "approval_seconds", "line_number"),
    [
        ({"top_level": "chain_seconds = 7200"}, 7200, 600, 2),
        ({"top_level": "chain_seconds = 7200", "app": "chain_seconds = 90"}, 90, 90, 5),
    ],
)
def test_explain_reports_the_effective_lifetimes(tmp_path, lines, chain_seconds, approval_seconds, line_number):
    config_file = write_config(tmp_path, **lines)
    output = CliRunner().invoke(app, ["explain", "app", "pay", "--ask", "payment", "--config", str(config_file)]).output
    assert f"the chain lasts {chain_seconds} s\n       {config_file}:{line_number}" in output
    assert f"which lasts up to {approval_seconds} s" in output


def test_countdown_shows_its_two_largest_units():
    countdowns = [format_countdown(seconds) for seconds in (0, HOUR - 1, HOUR, DAY - 1, DAY, 7 * DAY - 1)]
    assert countdowns == ["0 min 0 s", "59 min 59 s", "1 h 0 min", "23 h 59 min", "1 day 0 h", "6 days 23 h"]


def test_push_retries_slow_down_during_a_long_approval():
    assert 45 <= dispatcher._compute_backoff(60) <= 60
    assert 675 <= dispatcher._compute_backoff(61) <= 900
