"""Validators for the committed files. Unlike a client, they reject undocumented members."""

import json
from urllib.parse import parse_qsl

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from openapi.generator.files import OUTPUT_DIRECTORY

FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"


def read_json(name, **options):
    return json.loads((OUTPUT_DIRECTORY / name).read_text(encoding="utf-8"), **options)


def _forbid_additional_properties(node):
    return {"additionalProperties": False} | node if node.get("type") == "object" else node


DOCUMENT = read_json("broker.json", object_hook=_forbid_additional_properties)
SCHEMAS = {
    path.name: read_json(f"schemas/{path.name}", object_hook=_forbid_additional_properties)
    for path in OUTPUT_DIRECTORY.glob("schemas/*.json")
}
OPERATIONS = {path: operation for path, item in DOCUMENT["paths"].items() for operation in item.values()}
_SCHEMA_REGISTRY = Registry().with_resources(
    (name, DRAFT202012.create_resource(schema)) for name, schema in SCHEMAS.items()
)


def create_validator(file_name):
    return Draft202012Validator(SCHEMAS[file_name], registry=_SCHEMA_REGISTRY)


def validate(value, schema):
    """`schema` is a part of broker.json."""
    Draft202012Validator(schema | {"components": DOCUMENT["components"]}).validate(value)


def resolve_reference(node):
    if "$ref" not in node:
        return node
    *_, component_type, name = node["$ref"].split("/")
    return DOCUMENT["components"][component_type][name]


def list_form_schemas(path):
    """Returns the schemas of the endpoint's form or query. The token endpoint has one for each grant."""
    operation = OPERATIONS[path]
    if "requestBody" not in operation:
        return [get_parameter_schema(path, "query")]
    schema = operation["requestBody"]["content"][FORM_MEDIA_TYPE]["schema"]
    return schema.get("oneOf", [schema])


def get_parameter_schema(path, location):
    parameters = [parameter for parameter in OPERATIONS[path].get("parameters", ()) if parameter["in"] == location]
    return {
        "properties": {parameter["name"]: parameter["schema"] for parameter in parameters},
        "required": [parameter["name"] for parameter in parameters if parameter["required"]],
    }


def list_error_codes(path):
    codes = set()
    for status, response in OPERATIONS[path]["responses"].items():
        codes.update(response.get("x-errors", ()))
        if int(status) >= 400:
            codes.update(response["content"]["application/json"]["schema"]["allOf"][1]["properties"]["error"]["enum"])
    return codes


def check_response(path, response):
    response_object = OPERATIONS[path]["responses"][str(response.status_code)]
    for name, header in response_object.get("headers", {}).items():
        if name in response.headers or resolve_reference(header).get("required"):
            validate(response.headers[name], resolve_reference(header)["schema"])
    for name in DOCUMENT["components"]["headers"] if "requestBody" in OPERATIONS[path] else ():
        assert name in response_object["headers"] or name not in response.headers
    if response.content:
        media_type = response.headers["Content-Type"].partition(";")[0]
        validate(
            response.json() if media_type == "application/json" else response.text,
            response_object["content"][media_type]["schema"],
        )


def check_request(path, request):
    form = dict(parse_qsl((request.content or request.url.query).decode()))
    validate(form, {"oneOf": list_form_schemas(path)})
    headers = get_parameter_schema(path, "header")
    validate({name: request.headers[name] for name in headers["properties"] if name in request.headers}, headers)
    return form
