"""Checks for the names, numbers and times that users give, and their stored forms."""

import math
import reprlib
from datetime import UTC, datetime, timedelta
from typing import TypeAlias, overload

from queue_runtime.errors import InvalidInput

Duration: TypeAlias = float | timedelta

SECOND = 1_000_000
MAX_INT = 2**31 - 1
MAX_ID = 2**63 - 1
MAX_NAME_LENGTH = 128
MAX_KEY_BYTES = 1000
MAX_SECONDS = 1000 * 365 * 86400

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to write out a number of thousands of digits."""
        return "a huge number" if x.bit_length() > 256 else super().repr_int(x, level)


def refuse(what: str, expected: str, value: object) -> InvalidInput:
    return InvalidInput(f"{what} must be {expected}, not {_Brief().repr(value)}")


def text_of(value: object, what: str) -> str:
    try:
        return str(value)
    except (ValueError, RecursionError):
        raise refuse(what, "text", value) from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_key(value: object, what: str) -> str:
    """A group, a tag or a unique key."""
    if not isinstance(value, str) or not value:
        raise refuse(what, "a non-empty string", value)
    if len(value) > MAX_KEY_BYTES or len(value.encode(errors="replace")) > MAX_KEY_BYTES:
        raise refuse(what, f"at most {MAX_KEY_BYTES:,} bytes long", value)
    if not value.isprintable() and storable(value) != value:
        raise refuse(what, "free of NUL characters and lone surrogates", value)
    return str.__str__(value)


def check_name(value: object, what: str) -> str:
    """The name of a task, queue, schedule, limit or step."""
    if isinstance(value, str) and len(value) > MAX_NAME_LENGTH:
        raise refuse(what, f"at most {MAX_NAME_LENGTH} characters long", value)
    return check_key(value, what)


def check_queue(value: object) -> str:
    if value == "*":
        raise InvalidInput('a queue cannot be named "*", which stands for all queues')
    return check_name(value, "queue")


def check_int(value: object, what: str, low: int = -MAX_INT - 1, high: int = MAX_INT) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise refuse(what, f"a whole number from {low:,} to {high:,}", value)
    return int(value)


def check_id(value: object) -> int:
    """An id often comes back as text, from a URL or a form."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    return check_int(value, "a job's id", -MAX_ID, MAX_ID)


def check_amount(value: object, what: str, *, positive: bool = False) -> float:
    """A count of tokens, which need not be whole."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1e15:
        raise refuse(what, "a number from 0 to 1e15", value)
    if positive and not value:
        raise refuse(what, "more than 0", value)
    return float(value)


def seconds(value: object, what: str, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise refuse(what, "seconds or a timedelta", value)
    if not 0 <= number <= MAX_SECONDS:
        raise refuse(what, "a duration from 0 to 1,000 years", value)
    if positive and number * SECOND < 1:
        raise refuse(what, "longer than 0", value)
    return float(number)


def micros(value: object, what: str, *, positive: bool = False) -> int:
    """A duration as it is stored."""
    return round(seconds(value, what, positive=positive) * SECOND)


def timestamp(value: object, what: str) -> int:
    """A time as it is stored: microseconds since 1970, UTC."""
    if not isinstance(value, datetime):
        raise refuse(what, "an aware datetime", value)
    if value.utcoffset() is None:
        raise InvalidInput(
            f"{what} is a naive datetime; give it a time zone, as in datetime.now(UTC)"
        )
    if not 1 < value.year < 9999:
        raise refuse(what, "a time between the years 2 and 9998", value)
    return (value - _EPOCH) // _MICROSECOND


@overload
def moment(stamp: int) -> datetime: ...
@overload
def moment(stamp: None) -> None: ...
def moment(stamp: int | None) -> datetime | None:
    return None if stamp is None else _EPOCH + timedelta(microseconds=stamp)


def storable(text: str, length: float = math.inf) -> str:
    """`text` with what Postgres refuses escaped, and its middle cut if it passes `length`."""
    if len(text) > length:
        half = int(length) // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
