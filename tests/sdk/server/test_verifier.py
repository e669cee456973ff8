"""Verification of a hop and its proof, with a frozen clock and no broker."""

import secrets
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from hopseal import DatabaseStateStore
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.state_file import StateFile
from hopseal.server.verifier import RequestRejected, Verifier
from hopseal.wire import jose
from hopseal.wire.jose import PrivateKey
from hopseal.wire.tokens import Hop

BROKER_KEY, CALLER_KEY, OTHER_KEY = (PrivateKey.generate() for _ in range(3))
STARTED_AT = 1_800_000_000
AGENT_URL = "https://pay.example"


class StubRevocationFeed:
    """Reports a revocation only after `start` has been called."""

    revoked = ()

    async def start(self):
        self.revoked = ("revoked",)

    def is_revoked(self, hop_id):
        return hop_id in self.revoked


@pytest.fixture(autouse=True)
def frozen_clock(time_machine):
    time_machine.move_to(STARTED_AT + 20, tick=False)


def create_state_store(directory=None):
    agent = SimpleNamespace(
        issuer="https://broker.example", id="pay", _started_at=STARTED_AT, state_directory=directory
    )
    return FileStateStore(StateFile(agent))


def create_verifier(state_store=None):
    async def verify(token, typ):
        jose.require_type(token, typ)
        return BROKER_KEY.public.verify(token)

    return Verifier(
        SimpleNamespace(url=AGENT_URL, _broker=SimpleNamespace(feed=StubRevocationFeed(), verify=verify)),
        state_store or create_state_store(),
    )


def sign_hop(*, key=BROKER_KEY, typ="at+jwt", **overrides):
    defaults = Hop(
        "hop",
        "local|alice",
        AGENT_URL,
        ("app",),
        "chain",
        STARTED_AT + 3600,
        frozenset(),
        None,
        STARTED_AT,
        STARTED_AT + 120,
    )
    return key.sign(defaults.to_claims() | {"cnf": {"jkt": CALLER_KEY.public.thumbprint}} | overrides, typ=typ)


def sign_proof(token, key=CALLER_KEY, **overrides):
    defaults = {
        "jti": secrets.token_hex(),
        "htm": "POST",
        "htu": AGENT_URL,
        "iat": STARTED_AT + 20,
        "ath": jose.compute_digest(token),
    }
    return key.sign(defaults | overrides, typ="dpop+jwt", jwk=key.public.jwk)


def build_request(token, **overrides):
    return "POST", AGENT_URL, [f"DPoP {token}"], [sign_proof(token, **overrides)]


@contextmanager
def assert_rejected(code, fragment, *, status=401, chain_id="chain"):
    with pytest.raises(RequestRejected, match=fragment) as error_info:
        yield error_info
    assert error_info.value.status == status
    assert error_info.value.code == code
    assert error_info.value.chain_id == chain_id


def test_str_of_a_rejection_is_its_description():
    assert str(RequestRejected(401, "invalid_token", "Description.")) == "Description."


async def test_the_scheme_is_case_insensitive_and_whitespace_around_the_token_is_ignored():
    token = sign_hop()
    token_source = await create_verifier().verify("POST", AGENT_URL, [f"dpop  {token} "], [sign_proof(token)])
    assert token_source.hop.id == "hop"
    assert token_source.chain_id == "chain"


@pytest.mark.parametrize(
    ("authorizations", "status", "code", "expected_message"),
    [
        ([], 401, None, "DPoP"),
        (["Basic abc"], 401, None, "DPoP"),
        (["Bearer abc"], 401, "invalid_token", "bound to a key"),
        (["DPoP  "], 400, "invalid_request", "no token"),
        (["DPoP abc", "DPoP abc"], 400, "invalid_request", "one Authorization"),
    ],
)
async def test_a_request_has_one_authorization_of_the_dpop_scheme(authorizations, status, code, expected_message):
    with assert_rejected(code, expected_message, status=status, chain_id=None):
        await create_verifier().verify("POST", AGENT_URL, authorizations, [])


@pytest.mark.parametrize("proof_count", [0, 2])
async def test_a_request_has_one_proof(proof_count):
    token = sign_hop()
    with assert_rejected("invalid_dpop_proof", "exactly one"):
        await create_verifier().verify("POST", AGENT_URL, [f"DPoP {token}"], [sign_proof(token)] * proof_count)


@pytest.mark.parametrize(
    ("hop_overrides", "expected_message", "chain_id"),
    [
        ({"key": OTHER_KEY}, "signature", None),
        ({"typ": "approval+jwt"}, "typ", None),
        ({"aud": "https://other.example"}, "another agent", "chain"),
        ({"exp": STARTED_AT + 20}, "expired", "chain"),
        ({"cnf": {"jkt": OTHER_KEY.public.thumbprint}}, "another key", "chain"),
        ({"cnf": {}}, "another key", "chain"),
        ({"jti": "revoked"}, "revoked", "chain"),
    ],
)
async def test_a_rejection_has_the_chain_id_only_if_the_broker_signed_the_hop(
    hop_overrides, expected_message, chain_id
):
    with assert_rejected("invalid_token", expected_message, chain_id=chain_id):
        await create_verifier().verify(*build_request(sign_hop(**hop_overrides)))


async def test_a_proof_for_another_token_is_rejected():
    with assert_rejected("invalid_dpop_proof", "ath"):
        await create_verifier().verify(*build_request(sign_hop(), ath=jose.compute_digest(sign_hop(jti="other"))))


async def test_a_proof_is_accepted_once_across_verifiers():
    request_arguments = build_request(sign_hop())
    await create_verifier().verify(*request_arguments)
    with assert_rejected("invalid_dpop_proof", "used before"):
        await create_verifier().verify(*request_arguments)


async def test_a_used_proof_is_retained_while_a_worker_with_a_slow_clock_would_accept_it(time_machine):
    state_store = create_state_store()
    await create_verifier(state_store).verify(*build_request(sign_hop()))
    time_machine.move_to(STARTED_AT + 20 + 60 + 10, tick=False)
    assert len(await state_store.list_entries("proof")) == 1


@pytest.mark.parametrize(("hop_offset", "proof_offset"), [(0, 0), (0, 10), (-1, 11)])
async def test_a_proof_that_no_earlier_process_can_have_accepted_needs_no_nonce(hop_offset, proof_offset):
    token_source = await create_verifier().verify(
        *build_request(sign_hop(iat=STARTED_AT + hop_offset), iat=STARTED_AT + proof_offset)
    )
    assert token_source.hop.id == "hop"


@pytest.mark.parametrize(("hop_offset", "proof_offset"), [(0, -1), (-1, 0), (-1, 10)])
async def test_a_proof_from_before_the_state_was_created_needs_this_states_nonce(hop_offset, proof_offset, tmp_path):
    token = sign_hop(iat=STARTED_AT + hop_offset)
    issued_at = STARTED_AT + proof_offset
    current_verifier = create_verifier()
    earlier_verifier = create_verifier(create_state_store(tmp_path / "lost"))
    with assert_rejected("use_dpop_nonce", "nonce") as earlier_rejection:
        await earlier_verifier.verify(*build_request(token, iat=issued_at))
    with assert_rejected("use_dpop_nonce", "nonce") as current_rejection:
        await current_verifier.verify(*build_request(token, iat=issued_at, nonce=earlier_rejection.value.nonce))
    assert (
        await current_verifier.verify(*build_request(token, iat=issued_at, nonce=current_rejection.value.nonce))
    ).hop.id == "hop"


async def test_a_database_outlives_a_host_and_so_needs_no_nonce(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/state.db")
    token_source = await create_verifier(DatabaseStateStore(engine)).verify(
        *build_request(sign_hop(iat=STARTED_AT - 1), iat=STARTED_AT - 1)
    )
    await engine.dispose()
    assert token_source.hop.id == "hop"
