"""The service's own log: one line per event on standard error, as text or JSON."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from enginesmith.system.settings import Settings

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)


class _Formatter(logging.Formatter):
    """Writes a record, with the `fields` and the `traceback` that its `extra` may hold."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = dict(getattr(record, "fields", {}))
        if request_id := REQUEST_ID.get():
            fields["request_id"] = request_id
        trace = getattr(record, "traceback", None) or ""
        if record.exc_info:
            trace = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            line = {"time": time, "level": level, "process": self._process, "message": message}
            return json.dumps(line | fields | ({"traceback": trace} if trace else {}))
        # Quoted, so that a client's text cannot pass for a line of its own.
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        message = " ".join(message.splitlines())
        return f"{time} {level:7} {self._process}: {message}{pairs}\n{trace}".rstrip()


def configure_logging(settings: Settings, process: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, settings.log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("enginesmith").setLevel(settings.log_level.upper())
    # These would otherwise be the only lines in another format.
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logging.critical("The process failed", exc_info=error)
