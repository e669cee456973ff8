"""The static assets and their content hash. They are held in memory, so request input never becomes a file path."""

import hashlib
from dataclasses import dataclass
from importlib import resources

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "png": "image/png", "svg": "image/svg+xml"}


@dataclass(frozen=True, slots=True)
class Asset:
    content: bytes
    media_type: str


def _load_assets() -> dict[str, Asset]:
    assets = {}
    for file in (resources.files("hopseal_broker.pages") / "static").iterdir():
        extension = file.name.rpartition(".")[2]
        if extension in _MEDIA_TYPES:
            assets[file.name] = Asset(file.read_bytes(), _MEDIA_TYPES[extension])
    return assets


ASSETS = _load_assets()
VERSION = hashlib.sha256(b"".join(ASSETS[name].content for name in sorted(ASSETS))).hexdigest()[:12]


def get_asset_path(name: str) -> str:
    return f"/static/{VERSION}/{name}"
