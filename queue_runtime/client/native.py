"""Threads of the operating system, and a way to hear from them, with or without gevent.

Under gevent an event loop needs such a thread. A running loop belongs to its whole thread, so on a
greenlet it would seem to be running in every other greenlet too.
"""

import importlib
import sys
import threading
from _queue import SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Callable
from typing import Any, Protocol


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
