"""The Jinja environment, with its globals and filters."""

import time
from types import CodeType
from typing import ClassVar
from urllib.parse import urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.bccache import Bucket, BytecodeCache

from hopseal.wire.jose import compute_digest
from hopseal_broker.config import Config
from hopseal_broker.pages.rendering import assets, filters


class _ProcessBytecodeCache(BytecodeCache):
    """Shares compiled templates between environments, because each config reload and test broker creates one."""

    _code: ClassVar[dict[str, CodeType | None]] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.code = self._code.get(bucket.key)

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._code[bucket.key] = bucket.code


class Templates:
    def __init__(self, config: Config) -> None:
        self._environment = Environment(
            loader=PackageLoader("hopseal_broker.pages"),
            bytecode_cache=_ProcessBytecodeCache(),
            autoescape=True,
            undefined=StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.globals.update(
            url=config.url,
            connections=config.connections,
            asset=lambda name: config.url(assets.get_asset_path(name)),
            broker_host=urlsplit(config.issuer).netloc,
            seconds_until=lambda timestamp: max(0, int(timestamp - time.time())),
        )
        self._environment.filters.update(
            agent=config.get_agent_name,
            digest=compute_digest,
            scope_description=lambda scope: config.scopes.get(scope, scope),  # The config may no longer define it.
            displayed_details=filters.get_displayed_details,
            timestamp=filters.format_timestamp,
            currency_name=filters.get_currency_name,
            countdown=filters.format_countdown,
            duration=filters.format_duration,
        )

    def render(self, name: str, **values: object) -> str:
        return self._environment.get_template(f"{name}.html").render(values)
