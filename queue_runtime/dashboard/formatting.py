"""Values as people read them. These give plain text, which the templates escape."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from queue_runtime import Finding
from queue_runtime.dashboard import typed
from queue_runtime.values import counted

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
# Control characters, and those that would reorder the text around them.
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) or value >= 100 else f"{value:.3g}"


def compact(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return number(value)


def percent(share: float) -> str:
    """A few failures among many attempts are not rounded to none."""
    return (
        "<0.1%" if 0 < share < 0.001 else f"{number(round(share * 100, 0 if share >= 0.1 else 1))}%"
    )


def duration(value: float | timedelta) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    for unit, size in _UNITS:
        if seconds >= size:
            count = seconds / size
            return f"{number(round(count, 1 if count < 10 else 0))} {unit}"
    return f"{number(round(seconds * 1000, 1 if seconds < 0.01 else 0))} ms"


def exactly(value: float | timedelta) -> str:
    """For a setting, which must not be rounded: 630 is "10 min 30 s"."""
    left = round((value.total_seconds() if isinstance(value, timedelta) else value) * 1_000_000)
    parts = []
    for unit, size in _UNITS[:-1]:
        whole, left = divmod(left, size * 1_000_000)
        parts += [f"{whole} {unit}"] if whole else []
    if left or not parts:
        parts.append(f"{left / 1_000_000:f}".rstrip("0").rstrip(".") + " s")
    return " ".join(parts)


def amount(value: float) -> str:
    """For a setting, or a balance."""
    return f"{value:,.6f}".rstrip("0").rstrip(".")


def calendar(moment: datetime, zone: str = "UTC") -> str:
    local = moment.astimezone(ZoneInfo(zone))
    clock = f"{local:%H:%M:%S}".removesuffix(":00")
    return f"{local:%a} {local.day} {local:%b %Y}, {clock} {local:%Z}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith(('.', '?', '…')) else '.'}"


def leading(findings: Sequence[Finding], most: int) -> list[Finding]:
    """The first few of each check, so that one kind of trouble hides no other."""
    seen: Counter[str] = Counter()
    shown = []
    for finding in findings:
        seen[finding.check] += 1
        if seen[finding.check] <= most:
            shown.append(finding)
    return shown


def around_ids(text: str) -> list[str]:
    """Text and the ids of the jobs that it names, alternately."""
    return re.split(r"(?<=\b[Jj]ob )(?<!Deleted job )(\d{1,18})\b", text)


def relative(moment: datetime, now: datetime) -> str:
    seconds = round((moment - now).total_seconds())
    if not seconds:
        return "now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"


def clip(text: str, length: int) -> str:
    shown = _INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text[:length])
    return f"{shown}…" if len(text) > length else shown


def as_json(value: object, indent: int = 0) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def as_words(search: str) -> str:
    """A search without the names of arguments, so that their values are found anywhere."""
    return re.sub(r"[\w.-]+ ?= ?|#", "", search)


def query_value(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    return as_json(value) if isinstance(value, dict | bool) else typed.quoted(str(value))


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(number, percent, amount, counted, duration, exactly, relative, calendar),
        *(sentence, leading, around_ids, clip, as_json, as_words, query_value),
    )
}
