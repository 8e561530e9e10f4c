"""A suspended task's coroutines, with their variables and open `with` blocks.

Python has no public way to ask, so this reads what debuggers read. It has changed how it keeps
open blocks, and they must be found: run `make surroundings` on each new version.
"""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import (
    BuiltinMethodType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
)
from typing import Any, TypeAlias

from queue_runtime.worker.workflows.call_sites import OUTERMOST

Future: TypeAlias = asyncio.Future[Any]
_CALLS = __name__.replace("frames", "replay")
"""The module in which every call begins."""
MAX_WRAPPERS = 4
EXITS = ("__exit__", "__aexit__")
_WRAPPING = ("contextlib", "sqlalchemy.ext.asyncio.base")
"""The modules whose managers enter others, in a generator or a stack."""
_LINKS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def frames_of(
    task: asyncio.Task[Any], *, to_call: bool
) -> tuple[list[tuple[Any, FrameType]], bool]:
    """A task's coroutines, outermost first, and whether they end at a call that it has made."""
    found: list[tuple[Any, FrameType]] = []
    link: object = task.get_coro()
    while link is not None and (type(link) is CoroutineType or not asyncio.isfuture(link)):
        for frame_name, next_name in _LINKS:
            if frame := getattr(link, frame_name, None):
                if frame.f_code is OUTERMOST:
                    found = []
                elif to_call and frame.f_globals.get("__name__") == _CALLS:
                    return found, True
                else:
                    found.append((link, frame))
                link = getattr(link, next_name)
                break
        else:  # such as what an async generator's `__anext__` gives
            inner = gc.get_referents(link)
            link = next((i for i in inner if any(hasattr(i, n) for n, _ in _LINKS)), None)
    return found, False


def has_code_of_its_own(task: asyncio.Task[Any]) -> bool:
    """Whether it may go on to another call, unlike one that `gather` has made for a single call."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    return not (frame and frame.f_globals.get("__name__") == _CALLS)


def values_of(coroutine: object) -> list[Any]:
    """Its variables, and for each open `with` block the bound method that will end it."""
    values = gc.get_referents(coroutine)
    if sys.version_info >= (3, 14):  # which keeps such a method and its manager apart
        for at, (method, manager) in enumerate(pairwise(values)):
            name = type(method) in (FunctionType, MethodDescriptorType) and method.__name__
            if name in EXITS and getattr(type(manager), name, None) is method:
                values[at] = values[at].__get__(manager)
    return values


async def open_blocks(task: asyncio.Task[Any]) -> list[object]:
    """The context managers that a task is inside."""
    return await _look_at(task, lambda coroutine: _managers(coroutine, MAX_WRAPPERS))


def blocks_of(other: asyncio.Task[Any]) -> Iterator[list[object]]:
    """Each block that another task is inside: its manager, and what that has in hand."""
    for coroutine, _ in frames_of(other, to_call=True)[0]:
        for manager in _managers(coroutine, 0):
            managers = [manager, *_entered_by(manager, MAX_WRAPPERS)]
            wrapping = [one for one in managers if type(one).__module__ in _WRAPPING]
            yield managers + [v for one in wrapping for v in values_of(getattr(one, "gen", None))]


def is_inside(other: asyncio.Task[Any], manager: object) -> bool:
    """Whether another task has yet to begin leaving this block."""
    frames = frames_of(other, to_call=True)[0]
    leaving = (frame for _, frame in frames if frame.f_code.co_name in EXITS)
    if any(frame.f_locals.get("self") is manager for frame in leaving):
        return False
    return any(one is manager for coroutine, _ in frames for one in _managers(coroutine, 0))


async def in_hand(task: asyncio.Task[Any]) -> list[object]:
    """Those, and the values of its variables."""

    def held_by(coroutine: object) -> Iterator[object]:
        yield from _managers(coroutine, MAX_WRAPPERS)
        for value in values_of(coroutine):
            yield from gc.get_referents(value) if type(value) is CellType else [value]

    return await _look_at(task, held_by)


async def _look_at(
    task: asyncio.Task[Any], read: Callable[[object], Iterator[object]]
) -> list[object]:
    """A task's coroutines show only while it is suspended."""
    found: asyncio.Future[list[object]] = task.get_loop().create_future()

    def look() -> None:
        if not found.done():
            frames = frames_of(task, to_call=True)[0]
            found.set_result([value for link, _ in frames for value in read(link)])

    task.get_loop().call_soon(look)
    return await found


def _managers(holder: Any, depth: int) -> Iterator[object]:
    """Those of a coroutine's open blocks, and those that they have entered in their place."""
    exits = getattr(holder, "_exit_callbacks", None)  # of an `ExitStack`
    for value in values_of(holder) if exits is None else [exit for _, exit in exits]:
        is_method = type(value) in (MethodType, BuiltinMethodType)
        if is_method and getattr(value, "__name__", None) in EXITS:
            yield (manager := value.__self__)
            yield from _entered_by(manager, depth)


def _entered_by(manager: object, depth: int) -> Iterator[object]:
    if depth and type(manager).__module__ in _WRAPPING:
        yield from _managers(getattr(manager, "gen", manager), depth - 1)
