"""Over random policies and delegation trees, a derived token keeps its principal and never gains scope or lifetime."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support.oauth_client import assert_success
from tests.support.sample_config import SCOPES
from tests.support.signing import OMIT, decode_claims

AGENTS = ["app", *(f"a{index}" for index in range(9))]


@dataclass
class IssuedToken:
    token: str
    is_lease: bool
    path: list
    ancestor_lease_expiry: int

    @property
    def claims(self):
        return decode_claims(self.token)


def sample_subset(rng, values, probability):
    return [value for value in sorted(values) if rng.random() < probability]


def list_actors(act):
    return [*list_actors(act["act"]), act["sub"]] if "act" in act else [act["sub"]]


def build_case(seed):
    rng = random.Random(seed)
    edges = {
        caller: {callee: sample_subset(rng, SCOPES, 0.9) for callee in sample_subset(rng, set(AGENTS) - {caller}, 0.8)}
        for caller in AGENTS
    }
    edges["app"]["a0"] = sorted(SCOPES)
    agents = {name: {"may_call": may_call} for name, may_call in edges.items()}
    return pytest.param(rng, edges, id=f"seed{seed}", marks=pytest.mark.broker(agents=agents, chain_seconds=7200))


@pytest.mark.parametrize(("rng", "edges"), [build_case(seed) for seed in range(4)])
async def test_origin_and_downscoping_invariants_hold_in_any_tree(oauth, broker, provider, time_machine, rng, edges):
    now, issued_tokens, outcomes = 1_900_000_000, [], Counter()
    time_machine.move_to(now, tick=False)
    for user_name in ("alice", "bob"):
        started = assert_success(await oauth.start(provider.issue_token(user_name), target="a0"))
        issued_tokens.append(IssuedToken(started["refresh_token"], True, ["app"], now + 7200))
        issued_tokens.append(IssuedToken(started["access_token"], False, ["app", "a0"], now + 7200))

    for _ in range(300):
        now += rng.choice([0, 0, 0, 0, 0, 1, 5, 130] if rng.random() < 0.9 else [0, 0, 0, 400])
        time_machine.move_to(now, tick=False)
        unexpired_tokens = [entry for entry in issued_tokens if entry.claims["exp"] > now] or issued_tokens
        source = rng.choice(
            rng.choice(
                [issued_tokens, unexpired_tokens, unexpired_tokens, unexpired_tokens[-2:], unexpired_tokens[-2:]]
            )
        )
        agent = source.path[-1] if rng.random() < 0.9 else rng.choice(AGENTS)
        source_claims, target, requested_scopes = (
            source.claims,
            rng.choice(AGENTS),
            set(sample_subset(rng, SCOPES, 0.15)),
        )
        is_source_usable = agent == source.path[-1] and now < source_claims["exp"]
        is_lease_request = not source.is_lease and rng.random() < 0.4
        if is_lease_request:
            allowed, scopes = is_source_usable, set(source_claims["scope"].split())
            response = await oauth.take_lease(agent, source.token)
        else:
            edge = edges[agent].get(target)
            shared_scopes = set(source_claims["scope"].split()) & set(edge or ())
            scopes = requested_scopes or shared_scopes
            is_valid_target = edge is not None and target not in source.path and len(source.path) < 8
            allowed = is_source_usable and is_valid_target and scopes <= shared_scopes and bool(scopes or not edge)
            request_hop = oauth.refresh if source.is_lease else oauth.exchange
            response = await request_hop(agent, source.token, target, scope=" ".join(requested_scopes) or OMIT)

        assert response.status_code == (200 if allowed else 400), response.text
        outcomes[response.json().get("error", "lease" if is_lease_request else "hop")] += 1
        if not allowed:
            continue
        token = response.json()["access_token"]
        issued_claims = decode_claims(token)
        assert all(issued_claims[name] == source_claims[name] for name in ("sub", "txn", "txn_exp"))
        assert (list_actors(issued_claims["act"]), set(issued_claims["scope"].split())) == (source.path, scopes)
        if is_lease_request:
            assert issued_claims["exp"] == min(now + 3600, source.ancestor_lease_expiry, source_claims["txn_exp"])
            issued_tokens.append(IssuedToken(token, True, source.path, issued_claims["exp"]))
        else:
            assert (issued_claims["exp"], issued_claims["aud"]) == (
                min(now + 120, source_claims["exp"]),
                broker.url(target),
            )
            issued_tokens.append(IssuedToken(token, False, [*source.path, target], source.ancestor_lease_expiry))

    assert outcomes.keys() >= {"hop", "lease", "invalid_target", "invalid_scope", "invalid_request", "invalid_grant"}
    assert max(len(entry.path) for entry in issued_tokens) >= 5
