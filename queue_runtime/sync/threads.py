"""Running a plain function beside the event loop, with or without gevent.

Threads are reused, and there is always one more if the others are busy. So a worker's slots are
the only limit, and the host's own thread pools are left alone. They are daemons: one that never
ends cannot keep the process from exiting.

Under gevent an event loop needs a thread of the operating system. A running loop belongs to its
whole thread, so on a greenlet it would seem to be running in every other greenlet too.
"""

import asyncio
import contextlib
import contextvars
import importlib
import os
import sys
import threading
from _queue import SimpleQueue  # gevent replaces the one in `queue`
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


def threads_are_greenlets() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def start_native_thread(run: Callable[[], None], name: str) -> SimpleQueue[None]:
    """It does not keep the process from exiting. The queue is given an item when it ends."""
    ended: SimpleQueue[None] = SimpleQueue()
    patched = threads_are_greenlets()

    def main() -> None:
        try:
            run()
        finally:
            if patched:  # Python can crash if it exits while this is under way
                sys.modules["gevent"].get_hub().destroy(destroy_loop=True)
            ended.put(None)

    if patched:
        # The first hub imports gevent's loop, and two threads that do so at once can deadlock.
        sys.modules["gevent"].get_hub()
        sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(main, ())
    else:
        threading.Thread(target=main, name=name, daemon=True).start()
    return ended


class Mailbox(Protocol):
    """Any thread may put, and whoever made it gets."""

    def put(self, item: Any, /) -> None: ...
    def get(self) -> Any: ...


class _GreenletMailbox:
    """The thread's other greenlets run while this one waits."""

    def __init__(self, gevent: Any) -> None:
        self._loop = gevent.get_hub().loop
        self._items = importlib.import_module("gevent.queue").Queue()

    def put(self, item: Any, /) -> None:
        self._loop.run_callback_threadsafe(self._items.put, item)

    def get(self) -> Any:
        with self._loop.async_() as watcher:
            watcher.start(lambda: None)  # or gevent finds nothing to wait for, and raises LoopExit
            return self._items.get()


def new_mailbox() -> Mailbox:
    gevent = sys.modules.get("gevent")
    if gevent and (threads_are_greenlets() or isinstance(gevent.getcurrent(), gevent.Greenlet)):
        return _GreenletMailbox(gevent)
    return SimpleQueue()


ThreadResult: TypeAlias = tuple[Any, BaseException | None]
"""A value or an error. A future cannot carry every error itself: StopIteration is refused."""

IDLE_NAME = "queue-runtime-idle"
IDLE_SECONDS = 5.0


class _Pool:
    """One thread at a time is summoned, and summons the next if it leaves a call behind.

    So no call waits for another to end, yet a burst of short ones needs only a thread or two.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []
        self._one_is_coming = False

    def submit(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._summon()
            self._calls.append(call)

    def _summon(self) -> None:
        if self._one_is_coming:
            return
        if self._idle:
            self._idle.pop().release()
        else:
            threading.Thread(target=self._serve, name=IDLE_NAME, daemon=True).start()
        self._one_is_coming = True

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._run_calls(bell)
            if not bell.acquire(timeout=IDLE_SECONDS):
                with self._lock:
                    if bell in self._idle:
                        self._idle.remove(bell)
                        return
                bell.acquire()  # it was rung just as the time ran out

    def _run_calls(self, bell: threading.Lock) -> None:
        summoned = True
        while True:
            with self._lock:
                if summoned:
                    self._one_is_coming = summoned = False
                if not self._calls:
                    self._idle.append(bell)
                    return
                call = self._calls.popleft()
                if self._calls:
                    with contextlib.suppress(RuntimeError):  # out of threads: the rest wait
                        self._summon()
            call()


class _Inbox:
    """Results on their way to one event loop, which is woken once for all that have gathered."""

    def __init__(self) -> None:
        self._results: deque[tuple[asyncio.Future[ThreadResult], ThreadResult]] = deque()
        self._woken = False

    def put(self, future: asyncio.Future[ThreadResult], result: ThreadResult) -> None:
        self._results.append((future, result))
        if not self._woken:
            self._woken = True
            try:
                future.get_loop().call_soon_threadsafe(self._deliver)
            except RuntimeError:  # the thread outlived the loop
                self._results.clear()

    def _deliver(self) -> None:
        self._woken = False
        while self._results:
            future, result = self._results.popleft()
            if not future.done():
                future.set_result(result)


_pools: dict[int, _Pool] = {}
"""By process id, since a fork keeps no thread."""
_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Inbox] = WeakKeyDictionary()


def start_thread(fn: Callable[[], Any], name: str) -> asyncio.Future[ThreadResult]:
    """The future is done when `fn` has ended. Cancelling it does not stop the thread."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[ThreadResult] = loop.create_future()
    inbox = _inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox())

    def run() -> None:
        thread = threading.current_thread()
        thread.name = name
        result: ThreadResult
        try:
            result = context.run(fn), None
        except BaseException as error:
            result = None, error
        thread.name = IDLE_NAME
        inbox.put(future, result)

    (_pools.get(pid := os.getpid()) or _pools.setdefault(pid, _Pool())).submit(run)
    return future


async def in_thread(fn: Callable[[], T], name: str) -> T:
    result: T
    result, error = await start_thread(fn, name)
    if error is not None:
        raise error
    return result


def on_event_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that is running in this thread, if any."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Finish a coroutine that never suspends, so that sync callers share the async code."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a synchronous call tried to wait")
