"""The committed document matches the broker's declarations and error classes."""

import pytest
import schemathesis
from jsonschema import Draft202012Validator

from hopseal_broker import errors
from hopseal_broker.oauth import AGENT_ENDPOINTS, client_authentication, paths
from hopseal_broker.oauth.declarations import ERROR_MEMBERS, ERROR_REASONS
from hopseal_broker.oauth.grants import GRANTS
from hopseal_broker.oauth.pipeline import AgentEndpoint
from hopseal_broker.rules import authorization_request
from hopseal_broker.server.app import App
from openapi.generator.files import OUTPUT_DIRECTORY, render_files
from tests.openapi import contract
from tests.openapi.contract import DOCUMENT, OPERATIONS

# A page's errors are not API, and server_error is never an expected response.
ERROR_CLASSES = set(errors.OAuthError.__subclasses__()) - {errors.PageError, errors.ServerError}
for_each_endpoint = pytest.mark.parametrize("endpoint", AGENT_ENDPOINTS, ids=lambda endpoint: endpoint.path)


def test_committed_files_are_up_to_date():
    committed = {
        path.relative_to(OUTPUT_DIRECTORY).as_posix(): path.read_text("utf-8")
        for path in OUTPUT_DIRECTORY.rglob("*.json")
    }
    generated = render_files()
    stale = [name for name in committed | generated if committed.get(name) != generated.get(name)]
    assert not stale, "Run: python -m openapi.generator"


def test_the_files_are_valid():
    schemathesis.openapi.from_dict(contract.read_json("broker.json")).validate()
    for schema in (*DOCUMENT["components"]["schemas"].values(), *contract.SCHEMAS.values()):
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize("path", OPERATIONS)
def test_the_examples_fit_their_schemas(path):
    for message in (OPERATIONS[path].get("requestBody", {}), *OPERATIONS[path]["responses"].values()):
        for content in message.get("content", {}).values():
            for example in content.get("examples", {}).values():
                contract.validate(contract.resolve_reference(example)["value"], content["schema"])


async def test_documented_endpoints_match_the_app(broker):
    endpoints = App(broker.broker)._endpoints
    assert OPERATIONS.keys() == endpoints.keys() | {paths.AUTHORIZATION}
    for path, endpoint in endpoints.items():
        assert list(DOCUMENT["paths"][path]) == [endpoint.methods[0].lower()]
        assert str(endpoint.status) in OPERATIONS[path]["responses"]
        headers = contract.get_parameter_schema(path, "header")
        proof = "required" if "DPoP" in headers["required"] else "optional"
        declared_proof = endpoint.declaration.proof if isinstance(endpoint, AgentEndpoint) else "ignored"
        assert declared_proof == (proof if "DPoP" in headers["properties"] else "ignored"), path


def test_documented_grants_match_the_registry():
    assert {form["title"] for form in contract.list_form_schemas(paths.TOKEN)} == GRANTS.keys()


@for_each_endpoint
def test_documented_parameters_match_the_declaration(endpoint):
    for form in contract.list_form_schemas(endpoint.path):
        parameters = {**endpoint.parameters, **client_authentication.PARAMETERS}
        if endpoint.grants:
            parameters |= endpoint.grants[form["title"]].parameters
        assert form["properties"].keys() == parameters.keys()
        for name, parameter in parameters.items():
            assert (name in form["required"]) == parameter.is_required
            assert form["properties"][name].get("maxLength") == parameter.max_length


@for_each_endpoint
def test_documented_errors_match_the_declaration(endpoint):
    assert contract.list_error_codes(endpoint.path) == {error_class.code for error_class in endpoint.list_errors()}
    for error_class in endpoint.list_errors():
        assert (
            error_class.__doc__
            in OPERATIONS[endpoint.path]["responses"][str(error_class.default_status)]["description"]
        )
    for grant in endpoint.grants.values():
        assert {parameter.error_class for parameter in grant.parameters.values()} <= set(endpoint.list_errors())
    assert {parameter.error_class for parameter in endpoint.parameters.values()} <= set(endpoint.list_errors())


@pytest.mark.parametrize("path", [paths.AUTHORIZATION, paths.PUSHED_REQUEST])
def test_authorization_request_is_documented_at_both_endpoints(path):
    (form,) = contract.list_form_schemas(path)
    assert authorization_request.PARAMETERS.keys() <= form["properties"].keys()
    assert {error_class.code for error_class in authorization_request.ERRORS} <= contract.list_error_codes(path)


def test_grant_accepts_authorization_details_only_if_it_declares_them():
    for grant in GRANTS.values():
        assert grant.accepts_authorization_details == ("authorization_details" in grant.parameters)


def test_every_error_class_is_documented():
    codes = {error_class.code for error_class in ERROR_CLASSES}
    assert set().union(*map(contract.list_error_codes, OPERATIONS)) == codes
    assert DOCUMENT["components"]["examples"].keys() == codes
    members = DOCUMENT["components"]["schemas"]["Error"]["properties"]
    assert members.keys() == {"error", "error_description"} | ERROR_MEMBERS
    assert set(members["reason"]["enum"]) == ERROR_REASONS.keys()
