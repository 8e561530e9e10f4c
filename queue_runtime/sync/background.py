"""The event loop that serves synchronous calls, and the sessions that it keeps open between them.

A process has one, on a thread of its own, for all of its runtimes. It starts with the first call,
and ends when it has nothing left to do or to keep.
"""

import _thread
import asyncio
import atexit
import contextlib
import functools
import os
import sys
import time
from _queue import Empty, SimpleQueue
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.sync.calls import BlockingCall
from queue_runtime.sync.threads import on_event_loop, start_native_thread, threads_are_greenlets

T = TypeVar("T")

IDLE_SECONDS = 3.0
"""A test suite ends with DROP DATABASE, which waits only five seconds for connections to go."""
LIFETIME_SECONDS = 60.0
"""Opening checks the schema and looks up the host, which a busy process must also do at times."""
MOST_RUNTIMES = 8
"""A program that makes a runtime for each call must not use up the server's connections."""


class Session(Protocol):
    """A runtime's open connections, which close when their last user leaves."""

    def serves(self, bound: Any) -> bool: ...

    def join(self) -> object: ...

    async def leave(self) -> None: ...


S = TypeVar("S", bound=Session)
B = TypeVar("B")


@dataclass
class _Entry:
    session: Session
    opened_at: float
    used_at: float


class KeptSessions:
    """At most one for each owner. Being kept counts as a use, so no call is the last to leave."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._changing = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __contains__(self, owner: object) -> bool:
        return owner in self._entries

    async def get(self, owner: object, bound: B, open: Callable[[B], S]) -> S:
        # The old session has to be closed before a new one opens what may be the same file.
        async with self._changing:
            if (session := self.use(owner, bound)) is None:
                await self._drop(owner)
                if len(self._entries) == MOST_RUNTIMES:
                    await self._drop(min(self._entries, key=lambda o: self._entries[o].used_at))
                session, now = open(bound), time.monotonic()
                session.join()
                self._entries[owner] = _Entry(session, now, now)
            return cast(S, session)

    def use(self, owner: object, bound: object) -> Any:
        """From any thread: the owner's session, if one is kept and is as good as a new one."""
        entry, now = self._entries.get(owner), time.monotonic()
        if entry and now - entry.opened_at < LIFETIME_SECONDS and entry.session.serves(bound):
            entry.used_at = now
            return entry.session
        return None

    async def give_back(self, owner: object) -> None:
        async with self._changing:
            await self._drop(owner)

    async def give_back_idle(self, seconds: float) -> None:
        async with self._changing:
            for owner, entry in list(self._entries.items()):
                if time.monotonic() - entry.used_at >= seconds:
                    await self._drop(owner)

    async def _drop(self, owner: object) -> None:
        if entry := self._entries.pop(owner, None):
            await entry.session.leave()


LOOK_SECONDS = 0.5
LONGEST_STOP = 1.0
"""How long an exit or a fork waits for the kept connections to close, in seconds."""


class _Background:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._failure: OSError | None = None
        self.kept = KeptSessions()
        self.calls = 0
        self._pid = os.getpid()
        self._patched = threads_are_greenlets()
        self._stopping = asyncio.Event()
        self._is_paused = False
        self._stopped = start_native_thread(self._run, "queue-runtime-sync")

    def is_usable(self) -> bool:
        """A server that forks in C runs no fork hooks, and gevent may be patched in late."""
        same_world = self._pid == os.getpid() and self._patched == threads_are_greenlets()
        return same_world and self._failure is None

    def is_this_thread(self) -> bool:
        return self.loop is not None and self.loop is on_event_loop()

    def wait_for_loop(self) -> asyncio.AbstractEventLoop:
        while self.loop is None:
            if self._failure:
                raise DatabaseUnavailable(f"could not start an event loop: {self._failure}")
            time.sleep(0.0002)  # no lock suits both threads and greenlets
        return self.loop

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has just ended by itself
            self.wait_for_loop().call_soon_threadsafe(self._stopping.set)
        with contextlib.suppress(Empty):
            self._stopped.get(timeout=LONGEST_STOP)

    def pause_for_fork(self) -> None:
        """A child inherits the locks that this thread holds, such as OpenSSL's, as held for ever.

        Between two callbacks it holds none.
        """
        paused: SimpleQueue[None] = SimpleQueue()

        def pause() -> None:
            self._is_paused = True
            paused.put(None)
            with _forking:
                self._is_paused = False

        if self.loop and not (self._is_paused or self.is_this_thread()):
            with contextlib.suppress(RuntimeError, Empty):  # it has just ended, or is blocked
                self.loop.call_soon_threadsafe(pause)
                paused.get(timeout=LONGEST_STOP)

    def _run(self) -> None:
        # Under gevent a loop is tied to its thread, whose other greenlets uvloop would never run.
        new_loop = asyncio.SelectorEventLoop if self._patched else asyncio.new_event_loop
        with _forking:
            try:
                loop = new_loop()
            except OSError as error:
                self._failure = error
                return
            _keeping[loop], self.loop = self.kept, loop
        try:
            loop.run_until_complete(self._serve())
        finally:
            del _keeping[loop]
            loop.close()

    async def _serve(self) -> None:
        while not (self._stopping.is_set() or self._retire_if_unused()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._stopping.wait()
            await self.kept.give_back_idle(IDLE_SECONDS)
        await self.kept.give_back_idle(0)
        if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:  # interrupted calls
            await asyncio.wait(unwinding, timeout=LONGEST_STOP)

    def _retire_if_unused(self) -> bool:
        global _current
        with _lock:
            if self.calls or self.kept:
                return False
            if _current is self:
                _current = None
            return True


_current: _Background | None = None
_lock = _thread.RLock()  # gevent leaves this kind alone, and no greenlet switches while it is held
_forking = _thread.RLock()
"""Held during a fork, so that no background loop starts or goes on."""
_keeping: dict[asyncio.AbstractEventLoop, KeptSessions] = {}


def kept_on(loop: asyncio.AbstractEventLoop) -> KeptSessions | None:
    """Only a background loop keeps sessions."""
    return _keeping.get(loop)


def kept_for(owner: object, bound: object) -> Any:
    """From any thread: the session that is kept for `owner`, or None. It may close at any time."""
    background = _current
    return background.kept.use(owner, bound) if background and background.is_usable() else None


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Block until the coroutine has finished on the background loop."""
    with in_use() as loop:
        return BlockingCall(loop, coroutine).result()


@contextlib.contextmanager
def in_use() -> Iterator[asyncio.AbstractEventLoop]:
    """The background loop, which goes on running at least until this block ends."""
    global _current
    if sys.is_finalizing():  # starting a thread would hang
        raise DatabaseUnavailable("Python is shutting down, so it is too late for this call")
    with _lock:
        # A log handler or a finalizer can call from the background thread itself. That loop cannot
        # serve it, so another takes over, and the first ends when it is unused.
        if not (_current and _current.is_usable()) or _current.is_this_thread():
            _current = _Background()
        background = _current
        background.calls += 1
    try:
        yield background.wait_for_loop()
    finally:
        with _lock:
            background.calls -= 1


async def give_back(owner: object) -> None:
    """From any loop: close the session that is kept for `owner`, if there is one."""
    with _lock:
        if not ((background := _current) and background.is_usable() and owner in background.kept):
            return
        background.calls += 1
    try:
        loop, giving = background.wait_for_loop(), background.kept.give_back(owner)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(giving, loop))
    finally:
        with _lock:
            background.calls -= 1


@atexit.register
def _stop_if_idle() -> None:
    """Closing tidies SQLite's log away, and leaves a process that forks without our threads."""
    global _current
    with _lock:
        if not (_current and _current.is_usable()) or _current.calls:
            return
        if _current.is_this_thread():  # it cannot wait for itself
            return
        background, _current = _current, None
    background.stop()


@functools.cache
def stop_before_forks(driver: type) -> None:
    """Hooks run from the last registered to the first, and a driver's own may pause it."""
    if sys.platform != "win32":
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)


def _before_fork() -> None:
    _stop_if_idle()
    _forking.acquire()
    if (background := _current) and background.is_usable():
        background.pause_for_fork()


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # these hooks were added in the middle of this fork
        _forking.release()


def _forget() -> None:
    global _current, _lock, _forking
    _current, _lock, _forking = None, _thread.RLock(), _thread.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget)
