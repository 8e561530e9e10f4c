"""What the code on the way to a call says of it, without a look at the handler's tasks."""

import dis
import inspect
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple
from zlib import crc32

from queue_runtime.worker.attempt.handler import until_suspended

OUTERMOST = until_suspended.__code__
"""The frames outside this one are those of middleware."""

_WITH = bytes([dis.opmap["WITH_EXCEPT_START"]])
_TIMEOUTS = frozenset(
    {"timeout", "timeout_at", "wait_for", "as_completed", "fail_after", "move_on_after"}
    | {"TimeoutError", "FIRST_COMPLETED", "done"}
)


class _Site(NamedTuple):
    is_in_a_block: bool
    has_timeouts: bool
    digest: int


def call_site(skip: int) -> tuple[bool, str | None]:
    """About the stack above `skip` frames of the caller's.

    Gives whether it is inside a `with`, and so perhaps under a timeout or in a transaction. If any
    of its functions can tell whether something was in time, it also gives a digest of them all.
    """
    frame: FrameType | None = sys._getframe(skip + 1)
    is_in_a_block, has_timeouts, digest = False, False, 0
    while frame and (code := frame.f_code) is not OUTERMOST:
        if not (site := _site(code, frame.f_lasti, frame.f_globals.get("__name__"))):
            break
        is_in_a_block |= site.is_in_a_block
        has_timeouts |= site.has_timeouts
        digest += site.digest
        frame = frame.f_back
    return is_in_a_block, f"{digest:x}" if has_timeouts else None


@lru_cache(4096)
def _site(code: CodeType, offset: int, module: object) -> _Site | None:
    """None for the event loop, where a task's stack ends."""
    package = str(module).partition(".")[0]
    if package == "asyncio" and not code.co_flags & inspect.CO_COROUTINE:
        return None
    if package in ("asyncio", "anyio", "queue_runtime"):
        return _Site(package != "queue_runtime" and _is_in_a_block(code, offset), False, 0)
    names = set(code.co_names)
    constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
    return _Site(
        _is_in_a_block(code, offset),
        bool(names & _TIMEOUTS) or {"asyncio", "wait"} <= names,
        crc32(code.co_code + ascii((code.co_names, constants)).encode()),
    )


def _is_in_a_block(code: CodeType, offset: int) -> bool:
    """Follows an error from that instruction outwards, through the handlers that it would meet."""
    if (entries := getattr(dis.Bytecode(code), "exception_entries", None)) is None:
        return True
    for _ in entries:
        if not (entry := next((e for e in entries if e.start <= offset < e.end), None)):
            break
        offset = entry.target
        if code.co_code[offset + 2 : offset + 3] == _WITH:
            return True
    return False
