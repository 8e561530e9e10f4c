"""Which runtime a task uses, when several include it: each tenant's, or each test's own."""

import contextlib
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from queue_runtime.api.producer import Producer
from queue_runtime.errors import ConfigurationError
from queue_runtime.worker.attempt.attempt import current_attempt

_entered: ContextVar[tuple[weakref.ref["Blocks"], ...]] = ContextVar("entered", default=())
"""The blocks around the code that is running, outermost first. A task inherits its creator's."""


class Blocks:
    """The `with` blocks that hold one runtime open."""

    def __init__(self) -> None:
        self._created_at = time.monotonic_ns()
        self._left_at: int | None = None
        self._open: list[None] = []  # a count that threads can change

    def enter(self) -> None:
        self._open.append(None)
        _entered.set((*_entered.get(), weakref.ref(self)))

    def leave(self) -> None:
        """A fixture may leave in another context than it entered in, so no token is used."""
        self._open.pop()
        self._left_at = time.monotonic_ns()
        entered = _entered.get()
        last = max((n for n, blocks in enumerate(entered) if blocks() is self), default=None)
        _entered.set(tuple(blocks for n, blocks in enumerate(entered) if n != last))

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def has_replaced(self, other: "Blocks") -> bool:
        """Whether this runtime is open, and was made after the other had closed for good."""
        ended = other._left_at is not None and not other._open
        return bool(self._open) and ended and (other._left_at or 0) <= self._created_at


def select(candidates: Callable[[], dict[Producer, Blocks]]) -> Producer | None:
    """`candidates` gives the runtimes that include a task, oldest first."""
    if (found := _evident(candidates())) is not None:
        return found
    gc.collect()  # an application that a test has dropped is no candidate
    if (found := _evident(left := candidates())) is not None or not left:
        return found
    raise ConfigurationError(
        f"{len(left)} runtimes include this task, and nothing here says which one is meant. Use it"
        " inside `async with runtime:` or `with runtime.open_sync():`, or name the runtime, as in"
        " `runtime.enqueue(task.call(...))`"
    )


def _evident(runtimes: dict[Producer, Blocks]) -> Producer | None:
    if len(runtimes) <= 1:
        return next(iter(runtimes), None)
    by_blocks = {blocks: runtime for runtime, blocks in runtimes.items()}
    for entered in reversed(_entered.get()):
        if (blocks := entered()) in by_blocks and blocks:
            return by_blocks[blocks]
    if attempt := current_attempt.get():
        for runtime in runtimes:
            if runtime._registry is attempt.services.registry:
                return runtime
    tested = [runtime for runtime in runtimes if runtime._connections.clock]
    if len(tested) == 1:  # the harness takes in every thread
        return tested[0]
    *earlier, latest = runtimes
    is_alone = all(
        runtimes[latest].has_replaced(runtimes[other]) or _share_a_queue(latest, other)
        for other in earlier
    )
    return latest if is_alone else None


def _share_a_queue(one: Producer, other: Producer) -> bool:
    try:
        return one._connections.which_queue() == other._connections.which_queue()
    except ConfigurationError:
        return False
