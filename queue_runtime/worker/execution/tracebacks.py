"""An exception's traceback as text."""

import traceback
from types import CodeType, TracebackType

_MAX_CACHED = 256

_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}
"""Formatting reads and parses the source. Jobs tend to fail in the same place, so it is kept."""


def text_of(error: BaseException) -> tuple[str, bool]:
    """The text, and whether it is whole. If the error cannot be read, it is the stack alone."""
    stack = _stack(vars(BaseException)["__traceback__"].__get__(error))
    try:
        is_alone = error.__cause__ is None and error.__context__ is None
        if is_alone and not isinstance(error, BaseExceptionGroup):
            return stack + "".join(traceback.format_exception_only(error)), True
        return "".join(traceback.format_exception(error)), True
    except (Exception, SystemExit):
        return stack + type(error).__name__, False


def _stack(top: TracebackType | None) -> str:
    places, entry = [], top
    while entry:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code, entry.tb_lasti))  # code compares without its file
        entry = entry.tb_next
    key = tuple(places)
    if key and key not in _stacks:
        if len(_stacks) >= _MAX_CACHED:
            _stacks.clear()
        _stacks[key] = "Traceback (most recent call last):\n" + "".join(traceback.format_tb(top))
    return _stacks.get(key, "")
