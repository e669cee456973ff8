"""Assembles the OpenAPI document from the broker's endpoint declarations and error classes."""

import inspect
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from hopseal_broker import errors
from hopseal_broker.oauth import AGENT_ENDPOINTS, client_authentication, paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.pipeline import MAX_BODY_BYTES
from hopseal_broker.rules import authorization_request
from hopseal_broker.rules.forms import MAX_PARAMETERS
from hopseal_broker.rules.parameters import Parameter
from openapi.generator import examples
from openapi.generator.endpoints import GET_OPERATIONS, POST_OPERATIONS, GetOperation
from openapi.generator.parameters import DPOP_HEADER, PREFER_HEADER, build_form_schema, build_parameter_object
from openapi.generator.responses import ERROR_SCHEMA, RESPONSE_SCHEMAS
from openapi.generator.schema_builders import Json, build_enum, build_reference, build_string, build_url
from openapi.generator.token_schemas import STANDALONE_SCHEMAS

type ErrorClass = type[errors.OAuthError]

_DESCRIPTION = f"""\
The endpoints that agents and operators call. Their URLs are in the metadata.

Agents authenticate with `private_key_jwt`. It is sent in the form, so no security scheme represents it. A form is \
UTF-8, and has at most {MAX_BODY_BYTES} bytes and {MAX_PARAMETERS} parameters, each named once. An empty parameter \
counts as omitted, and an unknown one is ignored. A rejected request consumes its assertion and its proof, except \
with `use_dpop_nonce`. Later releases may add members to responses.

A wrong method results in 405 `invalid_request`, with `Allow`. Every GET that responds with JSON also supports HEAD.
"""
_HEADERS = {
    "Cache-Control": {"required": True, "schema": build_enum(["no-store"])},
    "DPoP-Nonce": {"description": "For the next proof, if dpop_nonces is enabled.", "schema": build_string()},
    "Retry-After": {"description": "Seconds.", "required": True, "schema": build_string(matching="[0-9]+")},
}
_HTML_CONTENT = {"text/html": {"schema": build_string()}}


def build_document() -> Json:
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    path_items = {path: {"get": _build_get_operation(operation)} for path, operation in GET_OPERATIONS.items()}
    path_items[paths.AUTHORIZATION] = {"get": _build_authorization_operation()}
    error_classes = {*authorization_request.PAGE_ERRORS, *authorization_request.REDIRECTED_ERRORS}
    for endpoint in AGENT_ENDPOINTS:
        path_items[endpoint.path] = {"post": _build_post_operation(endpoint)}
        error_classes.update(endpoint.list_errors())
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hopseal broker", "version": project["version"], "description": _DESCRIPTION},
        "servers": [{"url": "{issuer}", "variables": {"issuer": {"default": examples.CONFIG.issuer}}}],
        "paths": path_items,
        "components": {
            "schemas": {**RESPONSE_SCHEMAS, "Error": ERROR_SCHEMA, **STANDALONE_SCHEMAS},
            "headers": _HEADERS,
            "examples": {
                error_class.code: _build_error_example(error_class)
                for error_class in errors.OAuthError.__subclasses__()
                if error_class in error_classes
            },
        },
    }


def _build_get_operation(operation: GetOperation) -> Json:
    headers = ["Cache-Control"]
    success_response = _build_success_response([operation.response_schema], headers)
    return {
        "operationId": operation.operation_id,
        "summary": operation.summary,
        "description": operation.description,
        "responses": {"200": success_response, **_build_error_responses(operation.errors, headers)},
    }


def _build_post_operation(endpoint: EndpointDeclaration) -> Json:
    operation_id, schema_names = POST_OPERATIONS[endpoint.path]
    request_headers = []
    headers = ["Cache-Control"]
    if endpoint.proof != "ignored":
        request_headers.append(build_parameter_object(DPOP_HEADER, "header", is_required=endpoint.proof == "required"))
        headers.append("DPoP-Nonce")
    if endpoint.supports_long_polling:
        request_headers.append(build_parameter_object(PREFER_HEADER, "header", is_required=False))
    forms = _build_form_schemas(endpoint, operation_id)
    body = {
        "schema": _build_union(list(forms.values())),
        "examples": {name: {"value": examples.build_form_example(form)} for name, form in forms.items()},
    }
    responses = {
        str(endpoint.success_status): _build_success_response(schema_names, headers),
        "413": _build_error_response([errors.InvalidRequest], headers) | {"description": "The body is too large."},
        **_build_error_responses(endpoint.list_errors(), headers),
    }
    return {
        "operationId": operation_id,
        "summary": endpoint.summary,
        "description": "\n\n".join(form["description"] for form in forms.values()),
        "parameters": request_headers,
        "requestBody": {"required": True, "content": {"application/x-www-form-urlencoded": body}},
        "responses": dict(sorted(responses.items())),
    }


def _build_form_schemas(endpoint: EndpointDeclaration, operation_id: str) -> dict[str, Json]:
    """Returns one schema for each grant of `endpoint`, or a single schema if it has no grants."""
    if not endpoint.grants:
        parameters = {**endpoint.parameters, **client_authentication.PARAMETERS}
        return {operation_id: build_form_schema(parameters, endpoint.description)}
    forms = {}
    for grant_type, grant in endpoint.grants.items():
        parameters = {**endpoint.parameters, **grant.parameters, **client_authentication.PARAMETERS}
        parameters["grant_type"] = Parameter("grant_type", "", is_required=True, choices=(grant_type,))
        forms[grant_type] = {
            "title": grant_type,
            **build_form_schema(parameters, f"`{grant_type}`: {grant.description}"),
        }
    return forms


def _build_authorization_operation() -> Json:
    redirected_errors = authorization_request.REDIRECTED_ERRORS
    location = "The redirect_uri with iss (RFC 9207), any state, and either code, or error and error_description."
    responses: Json = {
        "200": {"description": "The sign-in page or the consent page.", "content": _HTML_CONTENT},
        "303": {
            "description": f"Redirects to the app, as a decision does.\n\n{_format_errors(redirected_errors)}",
            "headers": {"Location": {"description": location, "required": True, "schema": build_url()}},
            "x-errors": [error_class.code for error_class in redirected_errors],
        },
    }
    for status, response in _build_error_responses(authorization_request.PAGE_ERRORS, []).items():
        description = f"Shown to the user, or JSON with `Accept: application/json`.\n\n{response['description']}"
        responses[status] = response | {"description": description, "content": _HTML_CONTENT | response["content"]}
    return {
        "operationId": "authorize",
        "summary": "Request a user's consent to a chain",
        "description": "RFC 6749, section 4.1. Send client_id with either a request_uri, or response_type, "
        "redirect_uri, code_challenge, code_challenge_method and any of the others.",
        "parameters": [
            build_parameter_object(parameter, "query", is_required=name == "client_id")
            for name, parameter in authorization_request.QUERY_PARAMETERS.items()
        ],
        "responses": responses,
    }


def _build_success_response(schema_names: list[str], headers: list[str]) -> Json:
    content = {
        "schema": _build_union([build_reference(name) for name in schema_names]),
        "examples": {name: {"value": RESPONSE_SCHEMAS[name]["examples"][0]} for name in schema_names},
    }
    return {
        "description": "Success.",
        "headers": _build_references("headers", headers),
        "content": {"application/json": content},
    }


def _build_error_responses(error_classes: Sequence[ErrorClass], headers: list[str]) -> Json:
    responses = {}
    for status in sorted({error_class.default_status for error_class in error_classes}):
        matching_classes = [error_class for error_class in error_classes if error_class.default_status == status]
        error_headers = matching_classes[0]("").build_headers()
        responses[str(status)] = _build_error_response(matching_classes, [*headers, *error_headers])
    return responses


def _build_error_response(error_classes: list[ErrorClass], headers: list[str]) -> Json:
    codes = [error_class.code for error_class in error_classes]
    schema = {"allOf": [build_reference("Error"), {"properties": {"error": build_enum(codes)}}]}
    return {
        "description": _format_errors(error_classes),
        "headers": _build_references("headers", headers),
        "content": {"application/json": {"schema": schema, "examples": _build_references("examples", codes)}},
    }


def _build_error_example(error_class: ErrorClass) -> Json:
    members = examples.ERROR_MEMBERS.get(error_class.code, {})
    return {"value": {"error": error_class.code, "error_description": inspect.getdoc(error_class), **members}}


def _format_errors(error_classes: Iterable[ErrorClass]) -> str:
    return "\n".join(f"- `{error_class.code}`: {inspect.getdoc(error_class)}" for error_class in error_classes)


def _build_references(component_type: str, names: Iterable[str]) -> Json:
    return {name: {"$ref": f"#/components/{component_type}/{name}"} for name in names}


def _build_union(schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {"oneOf": schemas}
