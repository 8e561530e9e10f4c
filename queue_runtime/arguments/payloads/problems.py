"""Saying why a value does not fit, and where, without the value.

These messages go to logs and error trackers, and a value may be a password or a national id.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from queue_runtime.arguments.payloads.records import fields_of

_HIDDEN = "<hidden>"
_SHORTEST = 3
"""A shorter value gives nothing away, and hiding it would spoil a message such as "at least 1"."""


class Unmet(ValueError):
    """A value does not fit its annotation. The message says where."""


def step(name: object) -> str:
    """A member's part of a path. A dict's key is shown only if it looks like a field's name."""
    if isinstance(name, str) and name.isidentifier() and not re.search(r"\d{3}", name):
        return f".{name}"
    is_index = isinstance(name, int | str) and re.fullmatch(r"\d{1,4}", str(name))
    return f"[{name}]" if is_index else "[...]"


def problem_in(error: BaseException, path: str, value: object) -> str:
    """What a validator or a class raised when it was given `value`."""
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        return "; ".join(
            f"{_without(problem['input'], problem['msg'])}"
            f" - at `{path}{''.join(map(step, problem['loc']))}`"
            for problem in error.errors()[:5]
        )
    return f"{_without(value, str(error))} - at `{path}`"


def decoding_problem(error: Exception, text: str) -> str:
    """What went wrong in reading this JSON."""
    if not isinstance(error, msgspec.ValidationError):
        return str(error)
    message, path = str(error), "$"
    if at := re.search(r" - at (?:`key` in )?`(\$[^`]*)`\Z", message):
        message, path = message[: at.start()], at[1]
    if error.__cause__:
        data = None
        with suppress(msgspec.MsgspecError, RecursionError):
            data = msgspec.json.decode(text)
        return problem_in(error.__cause__, path, data)
    if invalid := re.match(r"Invalid (enum )?value", message):
        message = invalid[0]
    elif unknown := re.fullmatch(r"(Object contains unknown field) `(.*)`", message, re.DOTALL):
        message = message if step(unknown[2]).startswith(".") else unknown[1]
    return message + (at[0] if at else "")


def _without(value: object, message: str) -> str:
    """The message, less each part of the value, and whatever it quotes from within one."""
    texts = {text for text in _texts(value, 0) if len(text) >= _SHORTEST}
    texts |= {repr(text)[1:-1] for text in texts}
    for text in sorted((text for text in texts if text in message), key=len, reverse=True):
        if len(text) > 20:
            message = message.replace(text, _HIDDEN)
        else:
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", _HIDDEN, message)

    def hide(quoted: re.Match[str]) -> str:
        return _HIDDEN if any(quoted[2] in text for text in texts) else quoted[0]

    return re.sub(r"""(['"`])([^'"`]{3,})\1""", hide, message, count=20)


def _texts(value: Any, depth: int) -> Iterator[str]:
    fields = value if isinstance(value, Mapping) else fields_of(value)
    if fields is not None:
        yield from (str(name) for name in fields if not step(name).startswith("."))
        value = list(fields.values())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value if depth < 100 else ():
            yield from _texts(item, depth + 1)
    elif not isinstance(value, bool | None):
        with suppress(ValueError):  # Python refuses to write out thousands of digits
            yield str(value)
