"""Values as text that is safe for a terminal, and as JSON."""

import dataclasses
import json
from datetime import datetime, timedelta
from typing import Any


def clean(text: str) -> str:
    """On one line, with control and invisible characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def text_of(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:g}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}Z"
        case timedelta():
            return _duration(value.total_seconds())
        case dict() | list():
            return clean(json.dumps(value, ensure_ascii=False))
    return clean(str(value))


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size or (seconds and seconds % size == 0):
            return f"{round(seconds / size, 1):g}{unit}"
    return f"{seconds:.3g}s" if seconds >= 1 or not seconds else f"{seconds * 1000:.0f}ms"


def span(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=seconds)


def plain(value: Any) -> Any:
    """As JSON values. Times are ISO 8601, and durations are seconds."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    match value:
        case datetime():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_asdict"):
            return plain(value._asdict())
        case list() | tuple():
            return [plain(item) for item in value]
    return value


def json_of(value: object) -> str:
    """ASCII on one line, so that no control character is left in it either."""
    return json.dumps(plain(value))
