"""The level and the format of the log, which all of a server's processes share."""

import json
import logging
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The id of the HTTP request that is being handled. Every record logged meanwhile shows it."""

request_logger = logging.getLogger("whimbrel.requests")
"""Takes one record for each request. A record's `fields` become keys of the JSON format."""


@dataclass(frozen=True)
class LogSettings:
    level: int = logging.INFO
    as_json: bool = False

    @classmethod
    def current(cls) -> Self:
        """Return the settings of this process, for a child process to apply."""
        as_json = any(isinstance(it.formatter, _JsonFormatter) for it in logging.root.handlers)
        return cls(logging.getLogger("whimbrel").getEffectiveLevel(), as_json)

    def apply(self) -> None:
        """Send the log to stderr. Libraries stay at warnings and above."""
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonFormatter() if self.as_json else _TextFormatter())
        logging.basicConfig(handlers=[handler], level=max(self.level, logging.WARNING), force=True)
        logging.getLogger("whimbrel").setLevel(self.level)
        logging.captureWarnings(self.as_json)


class _TextFormatter(logging.Formatter):
    """Starts each line about a request with its id, and escapes what a client may have written."""

    def format(self, record: logging.LogRecord) -> str:
        if (id := request_id.get()) is None:
            return super().format(record)
        lines = [record.getMessage()]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n".join(f"[{id}] {line if line.isprintable() else ascii(line)}" for line in lines)


class _JsonFormatter(logging.Formatter):
    """Writes each record as one line of ASCII JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})
