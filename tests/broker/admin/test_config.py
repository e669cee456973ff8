"""Loading the config, and its error messages."""

import json

import pytest
from joserfc.jwk import ECKey, RSAKey

from hopseal.wire.jose import InvalidToken
from hopseal_broker import config
from hopseal_broker.errors import OperatorError
from hopseal_broker.upstream import provider_quirks

VALID_CONFIG = """issuer = "http://localhost:8400"
[scopes]
"trips:book" = "Réserver un voyage"
[providers.corp]
issuer = "https://id.example.com"
client_id = "hopseal"
[agents.app]
jwks_file = "key.json"
redirect_uris = ["https://app.example.com/callback"]
starts_from = { corp = "app-client" }
may_call = { travel = ["trips:book"] }
[agents.travel]
url = "https://travel.example.com"
jwks_file = "key.json"
may_ask = { payment = "trips:book" }
"""


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "key.json").write_text(json.dumps({"keys": [ECKey.generate_key().as_dict(private=False)]}))
    (tmp_path / "hopseal.toml").write_text(VALID_CONFIG, encoding="utf-8")
    return tmp_path / "hopseal.toml"


def get_load_error(config_file):
    with pytest.raises(OperatorError) as raised:
        config.load(config_file)
    return str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("may_call", "may_cal", "agents.app.may_cal: unknown key. Did you mean may_call?"),
        ("may_ask =", "hop_seconds = 60\nmay_ask =", "belongs at the top of the file"),
        ("[scopes]", "hop_seconds = 301\n[scopes]", "hop_seconds: must be less than or equal to 300"),
        ("[scopes]", 'database = "mysql://u:p@h/d"\n[scopes]', "database: must be sqlite:///FILE"),
        ("localhost:8400", "broker.example.com", "issuer: the URL must be https"),
        ("localhost:8400", "127.0.0.1:8400", "passkeys do not work on an IP address"),
        ("https://travel.example.com", "http://localhost:9000", "agents.travel.url: shares the issuer's host name"),
        ("https://app.example.com", "http://LOCALHOST:9000", "agents.app.redirect_uris: shares the issuer's host"),
        ("https://travel.example.com", "travel.example.com", "agents.travel.url: the URL is not an absolute"),
        ("[agents.app]", '[agents.app]\nurl = "https://travel.example.com/"', "agents.app has the same URL"),
        ("{ travel =", "{ hotel =", "agents.app.may_call.hotel: there is no such agent"),
        ('url = "https://travel.example.com"', "", "Give agents.travel a url"),
        ('["trips:book"]', '["trips:books"]', "the scope 'trips:books' is not declared"),
        ('["trips:book"]', '"trips:book"', "agents.app.may_call.travel: must be a list"),
        ("{ payment =", "{ payments =", "'payments' is not an approval type"),
        ("corp", "local", "providers.local: this name is reserved"),
        ('"app-client"', '"hopseal"', "the broker's own client_id"),
        ("{ corp =", "{ okta =", "there is no such provider"),
        ("[agents.app]", '[agents."my app"]', "an ID is 1 to 64 letters"),
        ("key.json", "gone.json", "agents.app.jwks_file: Cannot read"),
        ('"hopseal"', "“hopseal”", "not valid TOML: Invalid value (at line 6"),
    ],
)
def test_config_error_names_its_key(config_file, old, new, expected):
    config_file.write_text(VALID_CONFIG.replace(old, new), encoding="utf-8")
    assert expected in get_load_error(config_file)


@pytest.mark.filterwarnings("ignore:Key size")
def test_private_or_weak_agent_key_is_rejected(config_file):
    private_jwk = ECKey.generate_key().as_dict(private=True)
    weak_jwk = RSAKey.generate_key(1024).as_dict(private=False)
    for jwk, expected in ((private_jwk, "holds private key material"), (weak_jwk, "has 1024 bits")):
        config_file.with_name("key.json").write_text(json.dumps({"keys": [jwk]}))
        assert expected in get_load_error(config_file)
        assert private_jwk["d"] not in get_load_error(config_file)


def test_bom_and_crlf_are_accepted_and_utf16_is_rejected(config_file):
    expected_values = config.load(config_file).model_dump()
    config_file.write_text(VALID_CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert config.load(config_file).model_dump() == expected_values
    config_file.write_text(VALID_CONFIG, encoding="utf-16")
    assert "Save it as UTF-8" in get_load_error(config_file)


def test_the_environment_overrides_top_level_keys(config_file, monkeypatch):
    monkeypatch.setenv("HOPSEAL_HOP_SECONDS", "45")
    monkeypatch.setenv("HOPSEAL_ISSUER", "https://broker.example.com")
    monkeypatch.setenv("HOPSEAL_AGENT_ID", "not a config key")
    loaded = config.load(config_file)
    assert (loaded.hop_seconds, loaded.issuer) == (45, "https://broker.example.com")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[scopes]", 'hop_seconds = "2m"\n[scopes]', "hop_seconds: must be an integer, with no unit"),
        ("[scopes]", 'dpop_nonces = "maybe"\n[scopes]', "dpop_nonces: must be true or false"),
        ("[scopes]", "[scopes]\nhop_seconds = 60", "scopes.hop_seconds: this is a top-level key"),
        ("[scopes]", '[scopes]\nlog_level = "debug"', "scopes.log_level: this is a top-level key"),
        ("[scopes]", '[scopes]\ndatabase = "postgresql://u:hunter2@h/d"', "scopes.database: this is a top-level key"),
        ("[scopes]", '[notify.people]\n"crop|a" = []\n[scopes]', '"local|SUBJECT" or "corp|SUBJECT"'),
        ("[agents.travel]", "[agent.travel]", "agent: unknown key. Did you mean agents?"),
        ("[providers.corp]", "[provider.corp]", "provider: unknown key. Did you mean providers?"),
        ('"hopseal"', '"hopseal"\nclient_secret_file = "gone"', "Correct the path"),
    ],
)
def test_one_invalid_value_reports_one_problem_with_a_hint(config_file, old, new, expected):
    config_file.write_text(VALID_CONFIG.replace(old, new), encoding="utf-8")
    _, problem = get_load_error(config_file).splitlines()
    assert expected in problem
    assert "hunter2" not in problem


def test_duplicate_table_and_invalid_syntax_have_different_hints(config_file):
    config_file.write_text(VALID_CONFIG + "[scopes]\n", encoding="utf-8")
    assert "Define each key and table once" in get_load_error(config_file)
    config_file.write_text(VALID_CONFIG.replace("issuer = ", "issuer =\N{NO-BREAK SPACE}"), encoding="utf-8")
    assert "plain spaces" in get_load_error(config_file)


def test_private_key_file_as_jwks_file_is_reported(config_file):
    config_file.with_name("key.json").write_bytes(ECKey.generate_key().as_pem(private=True))
    assert "is a private key, which only its agent should hold. Use the .jwks.json file." in get_load_error(config_file)


def test_entra_application_token_without_idtyp_is_rejected():
    provider_quirks.require_user_token({"tid": "tenant", "oid": "0a-1b", "sub": "pairwise"}, "oid")
    with pytest.raises(InvalidToken, match="an application for itself"):
        provider_quirks.require_user_token({"tid": "tenant", "oid": "0a-1b", "sub": "0a-1b"}, "oid")
