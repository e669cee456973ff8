"""Writing key material. Nothing here overwrites a file."""

import json
import os
from pathlib import Path

from hopseal.wire.jose import PrivateKey


def write_private(path: Path, content: bytes) -> None:
    """Creates a file with mode 600 from the start, and any missing parent directories.

    Args:
        path: The file to create.
        content: The bytes to write. They are synced to disk before this returns.

    Raises:
        FileExistsError: `path` exists.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_jwks(path: Path, key: PrivateKey) -> None:
    """Creates a JWKS file that contains the public half of `key`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x") as file:
        file.write(json.dumps({"keys": [key.to_public_jwk()]}, indent=2) + "\n")
