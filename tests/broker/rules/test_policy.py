"""Policy validation and defaults."""

import pytest
from pydantic import ValidationError

from hopseal_broker.rules.policy import Agent, Connection, Policy
from tests.broker.rules.support import POLICY, expect_oauth_error

KEYS = {"jwks_uri": "https://keys.example"}
URL = "https://a.example"
MAIL = {"name": "Mail", "client_id": "me", "authorization_endpoint": URL, "token_endpoint": URL, "scopes": {"r": "R"}}


def list_problems(agent):
    other_agents = {"callee": KEYS | {"url": "https://callee.example"}, "app": KEYS}
    policy = Policy(scopes={"pay": "Pay"}, connections={"mail": MAIL}, agents=other_agents | {"a": agent})
    return list(policy.find_problems())


def test_an_agent_is_allowed_nothing_by_default():
    agent = Agent()
    assert (agent.acts_alone, agent.unsigned_card, agent.accepts) == (False, False, "dpop")
    assert not any([agent.redirect_uris, agent.starts_from, agent.may_call, agent.may_ask, agent.may_use])


def test_a_connection_authenticates_with_http_basic_by_default():
    assert Connection(**MAIL).auth_method == "client_secret_basic"


def test_a_chain_lasts_an_hour_by_default():
    assert Policy().chain_seconds == 3600


def test_a_policy_rejects_unknown_keys_and_is_immutable():
    with pytest.raises(ValidationError, match="extra_forbidden"):
        Policy(hop_second=60)
    with pytest.raises(ValidationError, match="frozen"):
        Policy().hop_seconds = 60


@pytest.mark.parametrize(
    ("key", "boundary_value", "invalid_value"),
    [
        ("hop_seconds", 30, 29),
        ("hop_seconds", 300, 301),
        ("chain_seconds", 60, 59),
        ("chain_seconds", 30 * 86400, 30 * 86400 + 1),
        ("approval_seconds", 30, 29),
        ("approval_seconds", 7 * 86400, 7 * 86400 + 1),
        ("max_pending", 1, 0),
        ("max_asks_per_hour", 1, 0),
    ],
)
def test_each_number_has_its_range(key, boundary_value, invalid_value):
    assert getattr(Policy(**{key: boundary_value}), key) == boundary_value
    with pytest.raises(ValidationError, match=key):
        Policy(**{key: invalid_value})


def test_the_longest_id_scope_and_label_are_accepted():
    agent_id = "0aZ._-".ljust(64, "x")
    scope = "!#[]~".ljust(128, "x")
    label = "x" * 120
    agent = Agent(name=label, url=URL, may_call={agent_id: [scope]})
    assert (agent.name, agent.url, agent.may_call) == (label, URL, {agent_id: {scope}})


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        *(({"may_call": {name: []}}, "an ID is") for name in ("", "-a", "a|b", "a\n", "x" * 65)),
        *(({"may_call": {"a": [scope]}}, "a scope is") for scope in ("", "a b", 'a"', "a\\", "é", "x" * 129)),
        ({"name": "x" * 121}, "1 to 120"),
        ({"url": f"{URL}?"}, "query"),
        ({"url": "http://a.example"}, "https"),
        ({"jwks_uri": "http://a.example"}, "https"),
        ({"redirect_uris": ["http://a.example"]}, "https"),
    ],
)
def test_a_malformed_id_scope_label_or_url_is_rejected(fields, reason):
    with pytest.raises(ValidationError, match=reason):
        Agent(**fields)


def test_the_name_of_an_unnamed_or_removed_agent_is_its_id():
    assert [POLICY.get_agent_name(agent_id) for agent_id in ("travel", "app", "gone")] == ["Travel", "app", "gone"]


@pytest.mark.parametrize(
    ("resource", "audience", "target"),
    [
        (None, None, None),
        (None, "travel", "travel"),
        ("https://travel.example", None, "travel"),
        ("https://travel.example", "travel", "travel"),
    ],
)
def test_a_target_is_named_by_url_by_id_or_by_both(resource, audience, target):
    assert POLICY.resolve_target(resource=resource, audience=audience) == target


@pytest.mark.parametrize(
    ("resource", "audience", "reason"),
    [
        ("https://travel.example/", None, "use 'https://travel.example'"),
        ("https://pay.example", None, "use 'https://pay.example/'"),
        ("https://TRAVEL.example", "travel", "from the config"),
        ("https://travel.example", "payments", "different agents"),
    ],
)
def test_a_target_that_is_not_exactly_one_agent_is_rejected(resource, audience, reason):
    with expect_oauth_error("invalid_target", reason):
        POLICY.resolve_target(resource=resource, audience=audience)


@pytest.mark.parametrize(
    "agent",
    [
        {"jwks_file": "a.json"},
        {"accepts": "bearer", "url": URL},
        KEYS | {"url": "https://callee.example/below"},
        KEYS | {"may_call": {"callee": ["pay"]}, "may_ask": {"payment": "pay"}, "may_use": {"mail": ["r"]}},
    ],
)
def test_a_valid_agent_has_no_problems(agent):
    assert list_problems(agent) == []


@pytest.mark.parametrize(
    ("agent", "key", "reason"),
    [
        ({}, "jwks_file", "exactly one"),
        (KEYS | {"jwks_file": "a.json"}, "jwks_file", "exactly one"),
        ({"accepts": "bearer"}, "accepts", "Bearer"),
        ({"accepts": "bearer", "url": URL, "may_call": {"callee": []}}, "accepts", "Bearer"),
        ({"accepts": "bearer", "url": URL, "may_ask": {"payment": "pay"}}, "accepts", "Bearer"),
        (KEYS | {"url": "https://CALLEE.example:443//"}, "url", "agents.callee"),
        (KEYS | {"url": URL, "may_call": {"a": []}}, "may_call.a", "twice"),
        (KEYS | {"may_call": {"gone": []}}, "may_call.gone", "no such agent"),
        (KEYS | {"may_call": {"app": []}}, "may_call.app", "a url"),
        (KEYS | {"may_call": {"callee": ["pay", "root"]}}, "may_call.callee", "'root'"),
        (KEYS | {"may_use": {"bank": []}}, "may_use.bank", "no such connection"),
        (KEYS | {"may_use": {"mail": ["r", "w"]}}, "may_use.mail", "'w'"),
        (KEYS | {"may_ask": {"budget": "pay"}}, "may_ask", "'budget'"),
        (KEYS | {"may_ask": {"payment": "root"}}, "may_ask", "'root'"),
    ],
)
def test_each_error_is_reported_once_under_its_key(agent, key, reason):
    [problem] = list_problems(agent)
    assert problem.startswith(f"agents.a.{key}: ") and reason in problem


def test_openid_cannot_be_declared_as_a_scope():
    [problem] = Policy(scopes={"openid": "Sign in"}).find_problems()
    assert problem.startswith("scopes.openid: ")
