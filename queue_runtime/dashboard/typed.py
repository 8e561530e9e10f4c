"""Reading what people type: numbers, durations, times, ids and JSON."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any

import msgspec

from queue_runtime import InvalidInput
from queue_runtime.arguments.payloads import exact_number

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 0.001),
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}

with_digits = msgspec.json.Decoder(float_hook=exact_number).decode
"""For what is sent to a job, whose numbers may be meant for a `Decimal`."""


class Mistake(InvalidInput):
    """One input is wrong. A page shows the message beside that `field`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise Mistake(field, str(error)) from None


def quoted(value: str) -> str:
    """A value for a link or a hidden input, where `text` would otherwise not read it back."""
    return msgspec.json.encode(value).decode() if _needs_quotes(value) else value


def text(typed: str) -> str:
    """Without the spaces around it. A name that really has some comes from `quoted`."""
    inner = _unquoted(typed)
    return inner if inner is not None and _needs_quotes(inner) else typed.strip()


def _needs_quotes(value: str) -> bool:
    inner = _unquoted(value)
    if inner is not None and _needs_quotes(inner):
        return True
    return not value or value != value.strip() or not value.isprintable()


def _unquoted(typed: str) -> str | None:
    try:
        return msgspec.json.decode(typed, type=str) if typed.startswith('"') else None
    except (msgspec.MsgspecError, UnicodeError):
        return None


def number(typed: str) -> int | float:
    """`.5`, `0,5`, `1,000` and `1 000` are all numbers. Anything else raises `ValueError`."""
    typed = typed.strip()
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([,\s_]\d{3})+(\.\d*)?", typed):
        typed = re.sub(r"[,\s_]", "", typed)
    if not re.fullmatch(r"[-+]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][-+]?\d{1,2})?", typed):
        raise ValueError(typed)
    if typed.lstrip("+-").isdigit():
        return int(typed)
    value = float(typed.replace(",", "."))
    return int(value) if value.is_integer() else value


def seconds(typed: str) -> float:
    """`90`, `1.5 min`, `hour` or `1 h 30 min`."""
    parts = re.findall(r"([^a-z]*)([a-z]*)", typed.strip().lower()[:100])[:-1]
    units = [_SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"))) for _, unit in parts]
    if not parts or None in units or (parts[1:] and not all(n.strip() and u for n, u in parts)):
        raise ValueError(typed)
    return sum(number(n or "1") * (size or 0) for (n, _), size in zip(parts, units, strict=True))


def time(typed: str) -> str:
    """In an address, the plus of an offset turns into a space."""
    return re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", typed)


def date_or_time(typed: str, field: str) -> date:
    try:
        is_date = len(typed) <= len("2030-01-31")
        return date.fromisoformat(typed) if is_date else datetime.fromisoformat(time(typed))
    except ValueError:
        example = "a date such as 2030-01-31, or a time such as 2030-01-31T09:00Z"
        raise Mistake(field, f"{field} must be {example}") from None


def ids(typed: str) -> list[int]:
    """As a list prints them, or bare, with spaces or commas between."""
    return [int(id.removeprefix("#")) for id in typed.replace(",", " ").split()]


def json_object(typed: str | bytes, field: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(typed)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Mistake(field, f"{field} must be a JSON object: {_fault(typed, error)}") from None
    if not isinstance(value, dict):
        raise Mistake(field, f'{field} must be a JSON object, such as {{"name": "value"}}')
    return value


def json_or_text(typed: str, field: str) -> Any:
    """A word needs no quotes, but what begins as JSON must be valid."""
    if not typed.lstrip().startswith(("{", "[", '"')):
        return _value(typed.strip())
    try:
        return msgspec.json.decode(typed)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Mistake(field, f"{field} is not valid JSON: {_fault(typed, error)}") from None


def _fault(typed: str | bytes, error: Exception) -> str:
    if not (at := re.search(r"\(byte (\d+)\)", str(error))):
        return "it is unfinished, or cannot be read"
    before = (typed.encode() if isinstance(typed, str) else typed)[: int(at[1])]
    lines = before.decode(errors="replace").split("\n")
    return f"there is a mistake on line {len(lines)}, near column {len(lines[-1]) + 1}"


def _value(typed: str) -> Any:
    try:
        return msgspec.json.decode(
            {"True": "true", "False": "false", "None": "null"}.get(typed, typed)
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return typed[1:-1] if typed[1:] and typed[0] == typed[-1] == "'" else typed
