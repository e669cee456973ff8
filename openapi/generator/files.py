"""Renders the generated files."""

import json
import re
from pathlib import Path

from openapi.generator.document import build_document
from openapi.generator.schema_builders import SCHEMA_REFERENCE_PREFIX, Json
from openapi.generator.token_schemas import STANDALONE_SCHEMAS

OUTPUT_DIRECTORY = Path(__file__).parents[1]


def render_files() -> dict[str, str]:
    """Returns the text of each file by its path relative to OUTPUT_DIRECTORY."""
    schemas = {
        f"schemas/{_build_file_name(name)}": _render_standalone_schema(name, schema)
        for name, schema in STANDALONE_SCHEMAS.items()
    }
    return {"broker.json": _render_json(build_document()), **schemas}


def _render_standalone_schema(name: str, schema: Json) -> str:
    text = _render_json({"$schema": "https://json-schema.org/draft/2020-12/schema", "title": name, **schema})
    return re.sub(rf"{SCHEMA_REFERENCE_PREFIX}(\w+)", lambda reference: _build_file_name(reference[1]), text)


def _build_file_name(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "-", name).lower() + ".json"


def _render_json(content: Json) -> str:
    return json.dumps(content, indent=2) + "\n"
