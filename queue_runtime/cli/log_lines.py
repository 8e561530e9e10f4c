"""A worker's log, on standard error: plain lines, or one JSON object for each record."""

import contextlib
import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from queue_runtime.cli.terminal import clean
from queue_runtime.logs import JobFilter
from queue_runtime.worker.attempt.log_capture import CAPTURE

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_text:
            fields["exception"] = record.exc_text
        elif record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _STANDARD and value is not None:
                fields.setdefault(name, value)
        return fields


class _Json(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        try:
            return json.dumps(fields, default=str, allow_nan=False)
        except (TypeError, ValueError):  # an `extra` with odd keys, a cycle or NaN
            return json.dumps({k: v if isinstance(v, int) else str(v) for k, v in fields.items()})


class _Plain(_Formatter):
    """A message stays on its line and a traceback is indented, so no text can forge a record."""

    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = "{time} {level:<7} {pid} {logger}: {message}".format_map(fields)
        if "job_id" in fields:
            job = {name: fields.get(f"job_{name}") for name in ("id", "kind", "attempt")}
            line += " [job={id} kind={kind} attempt={attempt}]".format_map(job)
        details = [str(fields[name]) for name in ("exception", "stack") if name in fields]
        indented = [f"    {row}" for detail in details for row in detail.split("\n")]
        return "\n".join(map(clean, [line, *indented]))


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    """It must not print a secret that the filters of the application's own handlers hide."""

    def emit(self, record: logging.LogRecord) -> None:
        if line := CAPTURE.filtered(record):
            super().emit(line)


@contextlib.contextmanager
def configured(format: str, level: str) -> Iterator[None]:
    """Enter this before importing the application, whose `basicConfig` then adds no duplicate."""
    if format == "none":
        yield
        return
    handler = _Console()
    handler.addFilter(JobFilter())
    handler.setFormatter(_Json() if format == "json" else _Plain())
    root = logging.getLogger()
    before, basic_config = root.level, logging.basicConfig

    def give_way(**options: Any) -> None:
        """`basicConfig` does nothing once the root has a handler, which would lose those given."""
        if options.get("handlers") or options.get("filename"):
            root.removeHandler(handler)
        basic_config(**options)

    logging.basicConfig = give_way
    root.addHandler(handler)
    root.setLevel(level.upper())
    try:
        yield
    finally:
        logging.basicConfig = basic_config
        root.removeHandler(handler)
        root.setLevel(before)


def after_the_applications() -> contextlib.AbstractContextManager[None]:
    """Once it is imported: go by what its filters have answered, so that none is asked twice."""
    root = logging.getLogger()
    root.handlers = sorted(root.handlers, key=lambda handler: isinstance(handler, _Console))
    return CAPTURE.at(logging.CRITICAL)
