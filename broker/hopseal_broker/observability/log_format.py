"""Formats the log as JSON Lines. JSON escaping prevents untrusted text from injecting a line."""

import json
import logging
from datetime import UTC, datetime

from hopseal_broker.observability import request_context

CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        context = request_context.get_request_context()
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "attributes", {}),
            "agent": context.agent,
            "chain_id": context.chain_id,
            "trace_id": context.trace_id,
            "logger": record.name,
            "pid": record.process,
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})
