"""A derived token never exceeds its source in scope or lifetime."""

from dataclasses import replace

import pytest

from hopseal_broker.rules import downscoping, ids
from hopseal_broker.rules.policy import Policy
from tests.broker.rules.support import NOW, POLICY, build_hop, expect_oauth_error


def derive_hop(source=None, *, target="payments", scopes=None, policy=POLICY):
    return downscoping.build_next_hop(policy, source or build_hop(), target=target, scopes=scopes, now=NOW + 0.9)


def derive_lease(source=None, *, scopes=None, horizon=NOW + 9000):
    return downscoping.build_lease(source or build_hop(), scopes=scopes, horizon=horizon, now=NOW + 0.9)


def start_chain(scopes=None, policy=POLICY):
    return downscoping.build_initial_tokens(
        policy, starter="app", principal="local|alice", target="travel", scopes=scopes, now=NOW + 0.9
    )


@pytest.mark.parametrize(
    ("scope", "expected_scopes", "expects_id_token"),
    [
        (None, None, False),
        (" ", None, False),
        ("openid", None, True),
        ("pay openid  book pay", {"book", "pay"}, True),
        ("openid:more", {"openid:more"}, False),
    ],
)
def test_openid_requests_an_id_token_and_grants_no_scope(scope, expected_scopes, expects_id_token):
    assert downscoping.parse_requested_scopes(scope) == expected_scopes
    assert downscoping.is_id_token_requested(scope) is expects_id_token


def test_a_chain_starts_with_a_root_lease_and_a_first_hop():
    root_lease, first_hop = start_chain(policy=POLICY.model_copy(update={"chain_seconds": 7200}))
    assert (root_lease.kind, root_lease.principal, root_lease.path) == ("lease", "local|alice", ("app",))
    assert (root_lease.issued_at, root_lease.expires_at, root_lease.chain_expires_at) == (NOW, NOW + 7200, NOW + 7200)
    assert (first_hop.kind, first_hop.path, first_hop.chain_id) == ("hop", ("app", "travel"), root_lease.chain_id)
    assert (root_lease.scopes, first_hop.scopes) == ({"book", "pay", "mail"}, {"book", "pay"})
    assert len({root_lease.id, root_lease.chain_id, first_hop.id}) == 3


def test_the_originating_client_may_downscope_but_not_exceed_its_maximum_scopes():
    root_lease, first_hop = start_chain({"pay", "mail"})
    assert (root_lease.scopes, first_hop.scopes) == ({"pay", "mail"}, {"pay"})
    with expect_oauth_error("invalid_scope", "carries 'admin'"):
        start_chain({"pay", "admin"})


def test_a_hop_keeps_its_sources_origin_and_adds_the_callee():
    source = build_hop(kind="lease")
    derived = derive_hop(source)
    path = ("app", "travel", "payments")
    assert derived == replace(source, kind="hop", id=derived.id, path=path, scopes={"pay"}, issued_at=NOW)
    assert derived.id != source.id


@pytest.mark.parametrize(("remaining_seconds", "expected_lifetime"), [(119, 119), (120, 120), (121, 120)])
def test_a_hop_lasts_two_minutes_and_never_outlives_its_source(remaining_seconds, expected_lifetime):
    assert derive_hop(build_hop(expires_at=NOW + remaining_seconds)).expires_at == NOW + expected_lifetime


def test_a_hop_gets_only_the_scopes_that_it_names():
    assert derive_hop(build_hop(path=("app",)), target="travel", scopes={"book"}).scopes == {"book"}


def test_an_edge_without_scopes_carries_identity_alone():
    assert derive_hop(target="clock").scopes == set()


@pytest.mark.parametrize(
    ("target", "scopes", "code", "reason"),
    [
        (None, None, "invalid_target", "Name the callee"),
        ("unknown", None, "invalid_target", "may not call"),
        ("app", None, "invalid_target", "twice"),
        ("travel", None, "invalid_target", "twice"),
        ("post", None, "invalid_scope", "none of the scopes"),
        ("post", {"mail"}, "invalid_scope", "source does not carry 'mail'"),
        ("payments", {"pay", "book"}, "invalid_scope", "payments does not carry 'book'"),
        ("clock", {"pay"}, "invalid_scope", "clock does not carry 'pay'"),
    ],
)
def test_a_hop_that_would_exceed_its_source_is_rejected(target, scopes, code, reason):
    with expect_oauth_error(code, reason):
        derive_hop(target=target, scopes=scopes)


def test_a_path_has_at_most_eight_agents():
    linear_policy = Policy(agents={caller: {"may_call": {callee: []}} for caller, callee in ("gh", "hi")})
    longest_hop = derive_hop(build_hop(path=tuple("abcdefg")), target="h", policy=linear_policy)
    assert longest_hop.path == tuple("abcdefgh")
    with expect_oauth_error("invalid_request", "at most 8"):
        derive_hop(longest_hop, target="i", policy=linear_policy)


@pytest.mark.parametrize("scopes", [None, {"book", "pay"}])
def test_a_lease_keeps_its_sources_path_and_scope(scopes):
    derived = derive_lease(scopes=scopes)
    assert derived == build_hop(kind="lease", id=derived.id, issued_at=NOW, expires_at=NOW + 3600)
    assert derived.id != build_hop().id


@pytest.mark.parametrize("scopes", [{"pay"}, {"book", "pay", "mail"}])
def test_a_lease_with_another_scope_is_rejected(scopes):
    with expect_oauth_error("invalid_scope", "keeps its source's scope"):
        derive_lease(scopes=scopes)


@pytest.mark.parametrize(("horizon", "expected_lifetime"), [(3599, 3599), (3600, 3600), (3601, 3600)])
def test_a_lease_lasts_an_hour_and_never_outlives_the_lease_above_it(horizon, expected_lifetime):
    assert derive_lease(horizon=NOW + horizon).expires_at == NOW + expected_lifetime


@pytest.mark.parametrize("derive", [derive_hop, derive_lease])
def test_an_id_never_predates_its_source_despite_clock_skew(derive):
    source = build_hop(id=ids.generate_id(NOW + 50))
    assert ids.get_time_prefix(derive(source).id) == ids.get_time_prefix(source.id)
