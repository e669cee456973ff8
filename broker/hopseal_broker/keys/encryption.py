"""Encryption and authentication tags, with keys derived from the secret file."""

import base64
import hmac
import re
import secrets
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hopseal_broker.config import read_text
from hopseal_broker.errors import OperatorError


def generate_secret() -> str:
    return secrets.token_urlsafe(32)


class Vault:
    """Derives a separate key for each `purpose`, so ciphertext for one purpose does not decrypt for another.

    `purpose` is the HKDF `info` input: changing a purpose's text makes its stored ciphertext unreadable.
    """

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise OperatorError(
                f"There is no secret at {path}. Restore it, or correct secret_file: the broker's keys are encrypted "
                "under it. If no copy is left, generate one with `hopseal init DIR`, and configure a new database."
            )
        self.path = path
        self._secret = read_text(path).strip()
        if not re.fullmatch(r"[!-~]{43,}", self._secret):
            raise OperatorError(
                f"{path} must contain one line of at least 43 random characters, as `hopseal init` writes."
            )

    def encrypt(self, purpose: str, plaintext: bytes) -> str:
        return self._create_fernet(purpose).encrypt(plaintext).decode()

    def decrypt(self, purpose: str, ciphertext: str) -> bytes:
        """Returns the plaintext. Raises ValueError unless `ciphertext` was encrypted with this secret and `purpose`."""
        try:
            return self._create_fernet(purpose).decrypt(ciphertext)
        except InvalidToken:
            raise ValueError(f"The ciphertext is not valid for the purpose {purpose!r}.") from None

    def compute_tag(self, purpose: str, text: str) -> str:
        """Returns the hexadecimal HMAC-SHA256 of `text` under the key for `purpose`."""
        return hmac.new(self._derive_key(purpose), text.encode(), "sha256").hexdigest()

    def _create_fernet(self, purpose: str) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._derive_key(purpose)))

    def _derive_key(self, purpose: str) -> bytes:
        return HKDF(hashes.SHA256(), length=32, salt=None, info=purpose.encode()).derive(self._secret.encode())
