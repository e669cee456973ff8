"""Reads both encodings of a file's bytes in A2A 0.3 over HTTP+JSON.

a2a-sdk writes and expects base64 of base64 in `fileWithBytes`. @a2a-js/sdk writes plain base64, which a2a-sdk would
reject or silently corrupt. No field declares the encoding, so it is inferred from all files of a response.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

_BYTES_FIELD = "fileWithBytes"
_FREE_FORM_FIELDS = ("data", "metadata")


def normalize_file_bytes(body: bytes) -> bytes:
    """Return `body` with its files in a2a-sdk's encoding. Its size and depth must have been checked."""
    if _BYTES_FIELD.encode() not in body:
        return body
    try:
        document = json.loads(body)
    except ValueError:
        return body  # a2a-sdk reports the syntax error.
    files = list(_find_files(document))
    if all(_is_encoded_twice(file[_BYTES_FIELD]) for file in files):
        return body
    for file in files:
        file[_BYTES_FIELD] = base64.b64encode(file[_BYTES_FIELD].encode()).decode()
    return json.dumps(document).encode()


def _find_files(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _find_files(item)
    elif isinstance(value, dict) and isinstance(value.get(_BYTES_FIELD), str):
        yield value
    elif isinstance(value, dict):
        yield from _find_files([member for name, member in value.items() if name not in _FREE_FORM_FIELDS])


def _is_encoded_twice(text: str) -> bool:
    try:
        decoded = base64.b64decode(text, validate=True)
        return base64.b64encode(base64.b64decode(decoded, validate=True)) == decoded
    except ValueError:
        return False
