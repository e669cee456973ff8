"""The claims of hops, notices and receipts."""

from dataclasses import replace

import pytest

from hopseal.wire.authorization_details import Payee, Payment
from hopseal.wire.jose import ExpiredToken, InvalidToken
from hopseal.wire.tokens import Hop, Notice, Receipt
from tests.support.sample_config import PAYMENT
from tests.support.signing import OMIT, remove_omitted

URL = "https://pay.example"
HOP = {
    "sub": "corp|alice",
    "aud": URL,
    "client_id": "booking",
    "act": {"sub": "booking", "act": {"sub": "travel", "act": {"sub": "app"}}},
    "txn": "chain",
    "txn_exp": 4600,
    "scope": "a b c d e",
    "cnf": {"jkt": "key"},
    "jti": "hop",
    "iat": 1000,
    "exp": 1120,
}
NOTICE = {"txn": "chain", "approval_id": "ap", "state": "AUTH_REQUIRED", "asker": "pay", "url": URL, "exp": 1120}
RECEIPT = {
    "approval_id": "ap",
    "sub": "corp|alice",
    "txn": "chain",
    "path": ["app", "pay"],
    "details": PAYMENT | {"amount": "500", "up_to": True},
    "redeemed": PAYMENT,
    "iat": 1000,
}


def parse_hop(*, audience=URL, now=1000, **overrides):
    return Hop.from_claims(remove_omitted(HOP | overrides), audience=audience, now=now)


def parse_notice(*, jwt="signed.text", now=1000, **overrides):
    return Notice.from_claims(remove_omitted(NOTICE | overrides), jwt=jwt, chain_id="chain", now=now)


def parse_receipt(*, jwt="signed.text", **overrides):
    return Receipt.from_claims(remove_omitted(RECEIPT | overrides), jwt=jwt)


def test_each_kind_has_its_own_type():
    assert (Hop.typ, Notice.typ, Receipt.typ) == ("at+jwt", "notice+jwt", "receipt+jwt")


def test_hop_lists_its_actors_in_call_order_and_round_trips():
    actors = ("app", "travel", "booking")
    assert parse_hop() == Hop("hop", "corp|alice", URL, actors, "chain", 4600, frozenset("abcde"), "key", 1000, 1120)
    assert parse_hop().to_claims() == HOP


def test_a_bearer_hop_has_no_key():
    assert parse_hop(cnf=OMIT) == replace(parse_hop(), thumbprint=None)
    assert "cnf" not in parse_hop(cnf=OMIT).to_claims()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"aud": f"{URL}/"}, "another agent"),
        ({"aud": [URL]}, "another agent"),
        ({"aud": OMIT, "audience": None}, "another agent"),
        ({"act": "booking"}, "act"),
        ({"act": {"sub": "booking", "act": {}}}, "sub"),
        ({"cnf": "key"}, "needs"),
        ({"cnf": {"x5t#S256": "certificate"}}, "jkt"),
        ({"scope": ["a"]}, "scope"),
    ],
)
def test_invalid_hop_is_rejected(overrides, reason):
    with pytest.raises(InvalidToken, match=reason):
        parse_hop(**overrides)


@pytest.mark.parametrize(
    ("parse", "names"),
    [
        (parse_hop, "jti sub act scope txn txn_exp iat exp"),
        (parse_notice, "approval_id state asker url exp"),
        (parse_receipt, "approval_id sub txn iat"),
    ],
)
def test_a_missing_claim_is_named(parse, names):
    for name in names.split():
        with pytest.raises(InvalidToken, match=f"needs .*{name}"):
            parse(**{name: OMIT})


@pytest.mark.parametrize(
    ("parse", "claim", "field", "limit"),
    [
        (parse_hop, "sub", "principal", 512),
        (parse_receipt, "sub", "principal", 512),
        (parse_notice, "url", "url", 2048),
    ],
)
def test_a_principal_and_a_link_may_be_longer_than_other_claims(parse, claim, field, limit):
    assert getattr(parse(**{claim: "x" * limit}), field) == "x" * limit
    with pytest.raises(InvalidToken, match=f"needs {claim}"):
        parse(**{claim: "x" * (limit + 1)})


@pytest.mark.parametrize("parse", [parse_hop, parse_notice])
def test_a_hop_and_a_notice_expire(parse):
    assert parse(now=1119.9).expires_at == 1120
    with pytest.raises(ExpiredToken):
        parse(now=1120)


def test_notice_round_trips():
    assert parse_notice() == Notice("chain", "ap", "AUTH_REQUIRED", "pay", URL, 1120)
    assert parse_notice().to_claims() == NOTICE


def test_notice_of_another_chain_is_rejected():
    with pytest.raises(InvalidToken, match="another chain"):
        parse_notice(txn="other")


def test_receipt_has_the_redeemed_details_not_the_approved_ones():
    receipt = parse_receipt()
    payee = Payee(**PAYMENT["payee"])
    assert receipt == Receipt("ap", "corp|alice", "chain", ("app", "pay"), Payment("412.50", "EUR", payee), 1000, "")
    assert (receipt.amount, receipt.currency, receipt.payee) == ("412.50", "EUR", payee)


def test_a_receipt_for_an_action_has_no_amount():
    with pytest.raises(AttributeError, match="no payment"):
        _ = parse_receipt(redeemed={"type": "action", "name": "Delete"}).amount


@pytest.mark.parametrize("parse", [parse_notice, parse_receipt])
def test_jwt_is_excluded_from_repr_and_equality(parse):
    assert parse().jwt == "signed.text"
    assert "signed.text" not in repr(parse())
    assert parse() == parse(jwt="signed.again")
