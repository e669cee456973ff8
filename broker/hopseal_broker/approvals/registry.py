"""The handler class for each `authorization_details` type."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from hopseal.wire.authorization_details import Details
from hopseal_broker.approvals import types
from hopseal_broker.approvals.handler import ApprovalHandler


def _load_handler_classes() -> dict[str, type[ApprovalHandler[Any]]]:
    for module in pkgutil.iter_modules(types.__path__):
        importlib.import_module(f"{types.__name__}.{module.name}")
    handler_classes: list[Any] = ApprovalHandler.__subclasses__()
    return {handler_class.details_class.type: handler_class for handler_class in handler_classes}


HANDLER_CLASSES: Mapping[str, type[ApprovalHandler[Any]]] = _load_handler_classes()


def create_handler(details: Details) -> ApprovalHandler[Details]:
    return HANDLER_CLASSES[details.type](details)
