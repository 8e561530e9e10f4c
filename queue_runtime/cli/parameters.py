"""Durations, times, JSON and job filters, as they are typed."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import click

from queue_runtime import State
from queue_runtime.arguments.payloads import exact_number

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,10}(?:\.\d+)?|\.\d+) ?(ms|[smhd]?)", str(text).strip())
    if not match:
        raise ValueError(f"{text!r} is not a duration such as 30, 90s, 5m, 2h or 7d")
    return float(match[1]) * _UNITS[match[2]]


def size(text: str) -> int:
    """As with memory everywhere, a GB is 1,024 MB. A bare number could be bytes or kilobytes."""
    match = re.fullmatch(r"(\d{1,10}(?:\.\d+)?) ?([mgt])i?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GB")
    return int(float(match[1]) * 1024 ** (2 + "mgt".index(match[2])))


def time(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 2030-01-31T09:00Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{text!r} has no time zone; write it like 2030-01-31T09:00Z or +01:00")
    return moment


def when(text: str) -> datetime:
    """A time, or a duration ago. That needs its unit: 20300131 could be either."""
    if not text.endswith(tuple("smhd")):
        return time(text)
    try:
        return datetime.now(UTC) - timedelta(seconds=duration(text))
    except OverflowError:
        raise ValueError(f"{text!r} is too long ago") from None


def _json(text: str, **options: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_whole, **options)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def json_or_text(text: str, **options: Any) -> Any:
    """A word needs no quotes, but what begins as JSON must be valid."""
    try:
        return _json(text, parse_constant=str, **options)
    except ValueError:
        if text.lstrip().startswith(("{", "[", '"')):
            raise
        return text


def json_object(text: str, **options: Any) -> dict[str, Any]:
    if not isinstance(value := _json(text, **options), dict):
        raise ValueError('it must be a JSON object, such as {"name": "value"}')
    return value


def arguments(text: str) -> dict[str, Any]:
    """A number keeps all of its digits, since it may be meant for a `Decimal`."""
    return json_object(text, parse_float=exact_number)


def signal_value(text: str) -> Any:
    return json_or_text(text, parse_float=exact_number)


def _whole(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise ValueError(f"a number of {len(digits):,} digits is too long") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice")
        members[key] = value
    return members


def argument(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ValueError(f"{text!r} is not NAME=VALUE, such as order=4711")
    json_or_text(value)
    return name.strip(), value


def job_id(text: str | int) -> int:
    """The dashboard prints ids as #1501."""
    if not re.fullmatch(r"#?-?\d{1,30}", str(text).strip()):
        raise ValueError(f"{text!r} is not a job's id")
    return int(str(text).strip().removeprefix("#"))


def states(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in list(State):
            raise ValueError(f"{name!r} is not one of {', '.join(State)}")
    return names


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Without the options that were left out."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def filter_of(options: dict[str, Any]) -> dict[str, Any]:
    """`--metadata {}` is left out, or it would pass for a filter while matching every job."""
    chosen = {name: value for name, value in given(options).items() if value not in ({}, ("",))}
    if "states" in chosen:
        chosen["states"] = [name for names in chosen["states"] for name in names]
    if "arguments" in chosen:
        try:
            typed = _without_repeats(chosen.pop("arguments"))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--arg") from None
        for name, value in typed.items():
            if re.fullmatch(r"[^\W\d][\w.-]*=-?\d[\d.]*", term := f"{name}={value}"):
                chosen["query"] = f"{term} {chosen.get('query', '')}"  # a number, or its text
            else:
                chosen.setdefault("args", {})[name] = json_or_text(value)
    return chosen


def filter_options(command: F) -> F:
    """Each option is named as the key of `Filter` that it sets."""

    def many(*names: str, **settings: Any) -> Callable[[F], F]:
        return click.option(*names, multiple=True, **settings)

    options = [
        many("--state", "states", type=states, metavar="STATE", help="In any of these states."),
        many("--kind", "kinds", metavar="KIND", help="Of any of these kinds."),
        many("--queue", "-q", "queues", metavar="NAME", help="In any of these queues."),
        many("--priority", "priorities", type=int, help="With any of these priorities."),
        many("--tag", "tags_all", metavar="TAG", help="With all of these tags."),
        many("--any-tag", "tags_any", metavar="TAG", help="With any of these tags."),
        click.option("--group", help="In this group."),
        click.option("--fair-key", metavar="KEY", help="With this fair key."),
        click.option(
            "--parent", "parent_id", type=job_id, metavar="ID", help="Children of this job."
        ),
        click.option("--undo-of", type=job_id, metavar="ID", help="The undo jobs of this flow."),
        click.option("--metadata", type=json_object, metavar="JSON", help="With these members."),
        many("--arg", "arguments", type=argument, metavar="NAME=VALUE", help="With this argument."),
        many("--search", metavar="TEXT", help="With this in the arguments or the last error."),
        click.option("--query", metavar="TEXT", help="As typed in the dashboard's search box."),
        click.option("--error", help="With this last error, as `jobs failures` shows it."),
        click.option("--message", help="With this message, as `jobs failures --split` shows it."),
        many("--waits", metavar="REASON", help="Pending for this reason, such as diverged."),
        click.option("--waiting-for", metavar="SIGNAL", help="Waiting for this signal."),
        click.option("--has-failed", is_flag=True, default=None, help="With a failed attempt."),
        *(
            click.option(
                f"--{event}-{side}",
                type=when,
                metavar="WHEN",
                help="A time, or 2h for 2 hours ago.",
            )
            for event in ("created", "finalized")
            for side in ("after", "before")
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
