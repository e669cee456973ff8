"""Schemathesis finds no server error. FUZZ_EXAMPLES and FUZZ_SEED set the run's length and seed."""

import asyncio
import json
import os
import re
from collections import Counter

import pytest
import schemathesis
from schemathesis.engine import events, from_schema

from hopseal_broker.oauth import paths
from hopseal_broker.pages.app import create_pages_app
from tests.openapi import auth_hooks, contract
from tests.openapi.samples import SAMPLE_BROKER, build_samples, parse_query
from tests.support.sample_config import BOOK

IS_LONG = "FUZZ_EXAMPLES" in os.environ
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "10"))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
CONFORMANCE = [f"{part}_conformance" for part in ("status_code", "content_type", "response_schema", "response_headers")]
# The pages do not declare their form and query fields. These are the ones for which the test has no valid value.
PAGE_FIELDS = [
    "after",
    "auth",
    "back",
    "before",
    "confirmation",
    "endpoint",
    "error",
    "old_auth",
    "old_endpoint",
    "passkey",
    "stopped",
]

pytestmark = [SAMPLE_BROKER, *([pytest.mark.both_databases] if IS_LONG else [])]


@pytest.fixture
def settings(settings):
    """Adds a client ID, which enables the provider sign-in routes."""
    settings["providers"]["corp"]["client_id"] = "hopseal"
    return settings


async def run_fuzzer(broker, document, hook, checks=()):
    """Returns the response count for each path and status."""
    config = {
        "seed": SEED,
        "base-url": broker.issuer,
        "suppress-health-check": ["all"],
        "analysis": {"constants": {"enabled": False}},
        "generation": {
            "mode": "all",
            "max-examples": EXAMPLES,
            "database": "none",
            "no-shrink": True,
            "allow-extra-parameters": False,
        },
        "phases": {"coverage": {"enabled": IS_LONG}, "stateful": {"enabled": False}},
        "checks": {"enabled": False, **{name: {"enabled": True} for name in ("not_a_server_error", *checks)}},
    }
    schema = schemathesis.openapi.from_dict(document, config=schemathesis.Config.from_dict(config))
    response_counts = Counter()
    problems = []

    def before_call(context, case, kwargs):
        kwargs["allow_redirects"] = False  # Only the broker is under test.
        broker.broker.store.watchers.is_draining = case.path != "/health/ready"  # So that no poll or stream waits.
        hook(case)

    def after_call(context, case, response):
        response_counts[case.path, response.status_code] += 1

    def run_engine():
        for event in from_schema(schema).execute():
            if isinstance(event, events.NonFatalError | events.FatalError):
                problems.append(repr(getattr(event, "value", None) or event.exception))
            elif isinstance(event, events.ScenarioFinished):
                failed = [check.failure_info for case_checks in event.recorder.checks.values() for check in case_checks]
                problems.extend(f"{info.failure}\n{info.code_sample}" for info in failed if info)

    for callback in (before_call, after_call):
        schemathesis.hook(callback)
    try:
        await asyncio.to_thread(run_engine)
    finally:
        for callback in (before_call, after_call):
            schemathesis.hooks.unregister(callback)
    statuses = Counter()
    for (_, status), count in sorted(response_counts.items(), key=lambda item: item[0][1]):
        statuses[status] += count
    print(f"\n{response_counts.total()} responses: {dict(statuses)}")
    assert not problems, "\n\n".join(problems)
    assert {path for path, _ in response_counts} == document["paths"].keys()
    return response_counts


async def test_endpoints_return_no_server_error(broker, oauth, alice):
    hook = auth_hooks.AgentAuthHook(oauth, SEED, await build_samples(oauth, alice))
    response_counts = await run_fuzzer(broker, contract.read_json("broker.json"), hook, CONFORMANCE)
    assert {path for path, status in response_counts if status < 300} >= {sample.path for sample in hook.samples}


async def test_pages_return_no_server_error(broker, oauth, alice):
    approval = await oauth.create_approval()
    options = (await alice.post("/sign-in/options")).json()
    # A valid assertion for another challenge passes the parsers and does not change the session.
    credential = alice.passkey.get(options | {"challenge": "AAAA"}, alice.origin)
    provider_url = (await alice.post("/providers/corp/sign-in")).json()["url"]
    # The wrong nonce, for the same reasons.
    callback = oauth.provider.authorize(provider_url, nonce="another")
    valid_values = {
        "query": parse_query(oauth.build_authorize_url()) | parse_query(callback),
        "path": {"approval_id": approval["url"].rpartition("/")[2], "name": "corp"},
        "body": {
            "credential": json.dumps(credential),
            "invite": (await broker.invite("bob")).partition("#")[2],
            "principal": "corp|alice",
            "decision": "allow",
            "scope": BOOK,
        },
    }
    response_counts = await run_fuzzer(
        broker,
        build_pages_document(broker, [*valid_values["body"], *valid_values["query"]]),
        auth_hooks.BrowserAuthHook(oauth, SEED, alice, valid_values),
    )
    assert response_counts["/approvals/{approval_id}", 200]


def build_pages_document(broker, known_fields):
    """Builds a document from the page routes, in which every route accepts every field."""
    fields = {name: {"type": "string"} for name in sorted({*PAGE_FIELDS, *known_fields})}
    query = sorted(contract.get_parameter_schema(paths.AUTHORIZATION, "query")["properties"] | fields)
    body = {
        "content": {contract.FORM_MEDIA_TYPE: {"schema": {"type": "object", "properties": fields}}},
        "required": True,
    }
    document = {"openapi": "3.1.0", "info": {"title": "Pages", "version": "0"}, "paths": {}}
    for path, methods in create_pages_app(broker.broker).openapi()["paths"].items():
        locations = [(name, "path") for name in re.findall(r"{(\w+)}", path)] + [(name, "query") for name in query]
        parameters = [
            {"name": name, "in": location, "required": location == "path", "schema": {"type": "string"}}
            for name, location in locations
        ]
        operation = {"parameters": parameters, "responses": {"default": {"description": "Any"}}}
        document["paths"][path] = {
            method: operation | ({"requestBody": body} if method == "post" else {}) for method in methods
        }
    return document
