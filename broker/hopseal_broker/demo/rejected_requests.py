"""Sends the invalid requests that a malicious agent would, in a second user's chain on the demo's own broker."""

import json
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any, NamedTuple

import httpx

from hopseal.errors import BrokerError
from hopseal.wire import constants
from hopseal.wire.dpop import make_proof
from hopseal_broker.demo.trip_scenario import BOOK, CHARGE
from hopseal_broker.testing import LocalBroker, Person
from hopseal_trip.assistant import Assistant
from hopseal_trip.payments import PRICE


class Attempt(NamedTuple):
    description: str
    expected_error: str
    response_body: Mapping[str, Any]


async def show_rejected_requests(broker: LocalBroker, assistant: Assistant) -> bool:
    """Prints each attempt's result. Returns True if each was rejected with its expected error code."""
    bob = await broker.person("bob")
    session: dict[str, str] = {}
    callback_url = await bob.allow(await assistant.sign_in(session))
    chain = await assistant.callback(session, callback_url)
    hop = await chain.auth(broker.url("travel")).token()
    print("\nThese requests, in a chain of Bob's, must be rejected:\n")
    all_rejected = True
    for attempts in (_try_agent_requests(broker, hop), _try_broker_requests(broker, hop, bob)):
        async for description, expected_error, body in attempts:
            if body.get("error") == expected_error:
                print(f"REJECTED  {description}")
            else:
                print(f"NOT REJECTED AS EXPECTED  {description}")
                all_rejected = False
            print(f"          {body.get('error')}: {body.get('error_description')}")
    return all_rejected


async def _try_agent_requests(broker: LocalBroker, hop: str) -> AsyncIterator[Attempt]:
    url = f"{broker.url('travel')}/tasks"

    def build_headers(agent_id: str) -> dict[str, str]:
        proof = make_proof(broker.keys[agent_id], "GET", url, token=hop)
        return {"Authorization": f"DPoP {hop}", "DPoP": proof, "A2A-Version": "1.0"}

    async with httpx.AsyncClient(trust_env=False) as http:
        response = await http.get(url, headers=build_headers("mallory"))
        yield Attempt(
            "A stolen token: Mallory sends the app's hop with her own proof.", "invalid_token", response.json()
        )
        valid_headers = build_headers("app")
        (await http.get(url, headers=valid_headers)).raise_for_status()
        response = await http.get(url, headers=valid_headers)
        yield Attempt("A replayed proof: the app's request is sent again.", "invalid_dpop_proof", response.json())


async def _try_broker_requests(broker: LocalBroker, hop: str, bob: Person) -> AsyncIterator[Attempt]:
    payments = broker.agent("payments")

    def exchange_token(caller: str, source: str, callee: str, scope: str) -> Awaitable[dict[str, Any]]:
        form = {
            "subject_token": source,
            "subject_token_type": constants.ACCESS_TOKEN,
            "audience": callee,
            "scope": scope,
        }
        return broker.agent(caller)._broker.post("token_endpoint", {"grant_type": constants.TOKEN_EXCHANGE, **form})

    downscoped_hop = (await exchange_token("travel", hop, "booking", BOOK))["access_token"]
    body = await _capture_response(exchange_token("booking", downscoped_hop, "payments", CHARGE))
    yield Attempt(f"A wider scope: booking was given {BOOK}, and requests {CHARGE}.", "invalid_scope", body)

    for caller, callee in (("travel", "booking"), ("booking", "payments")):
        hop = (await exchange_token(caller, hop, callee, CHARGE))["access_token"]
    form = {"login_hint_token": hop, "authorization_details": json.dumps([PRICE.to_wire()])}
    approval_request = await payments._broker.post("backchannel_authentication_endpoint", form)
    await bob.approve(await bob.wait_for_next_request())
    token_response = await payments._broker.post(
        "token_endpoint", {"grant_type": constants.CIBA, "auth_req_id": approval_request["auth_req_id"]}
    )

    def redeem_approval(amount: str, key: str) -> Awaitable[dict[str, Any]]:
        details = json.dumps([PRICE.to_wire() | {"amount": amount}])
        form = {"token": token_response["access_token"], "authorization_details": details, "idempotency_key": key}
        return payments._broker.post("approval_redemption_endpoint", form)

    body = await _capture_response(redeem_approval("4125.00", "changed"))
    yield Attempt(
        f"A changed amount: Bob approved {PRICE.amount}, payments tries 4125.00.",
        "invalid_authorization_details",
        body,
    )
    if "receipt" not in body:
        await redeem_approval(PRICE.amount, "first")
    body = await _capture_response(redeem_approval(PRICE.amount, "second"))
    yield Attempt("A second redemption: payments redeems the approval again.", "already_redeemed", body)


async def _capture_response(request: Awaitable[dict[str, Any]]) -> Mapping[str, Any]:
    try:
        return await request
    except BrokerError as error:
        return error.answer
