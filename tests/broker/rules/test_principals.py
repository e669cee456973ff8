"""Parsing and classification of principals."""

import pytest

from hopseal_broker.rules import principals


def test_every_realm_except_agent_is_a_user_realm():
    assert principals.build_agent_principal("app") == "agent|app"
    assert not principals.is_user("agent|app")
    assert all(map(principals.is_user, ["local|agent|app", "agents|alice"]))


def test_a_bare_name_is_local():
    assert principals.parse_user_principal("alice", []) == "local|alice"


@pytest.mark.parametrize("name", ["local|alice", "corp|auth0|17", pytest.param("corp|" + "x" * 255, id="longest")])
def test_a_qualified_name_is_unchanged(name):
    assert principals.parse_user_principal(name, ["corp"]) == name


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("agent|app", "local, corp"),
        ("|alice", "local, corp"),
        ("corp|", "1 to 255"),
        pytest.param("x" * 256, "1 to 255", id="too long"),
        (" alice", "space"),
        ("corp|alice ", "space"),
    ],
)
def test_an_invalid_user_name_is_rejected(name, reason):
    with pytest.raises(ValueError, match=reason):
        principals.parse_user_principal(name, ["corp"])


def test_a_name_with_an_invisible_character_is_rejected():
    with pytest.raises(ValueError, match="invisible"):
        principals.parse_user_principal("ali\u200bce", [])
