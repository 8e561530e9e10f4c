"""Calling a step's function. Nothing here knows how its result is stored."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias

from queue_runtime.arguments.payloads import check_size
from queue_runtime.arguments.signature import is_async, step_codec
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.workflows.retries import StepPolicy
from queue_runtime.sync.calls import BlockingCall, unattended, waiting_call
from queue_runtime.sync.threads import ThreadResult
from queue_runtime.values import refuse
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.attempt.handler import contained

Keep: TypeAlias = Callable[[str], Awaitable[None]]


class Action(Protocol):
    """What a step does."""

    async def run(self, policy: StepPolicy, keep: Keep) -> None:
        """Make one try, and give its result to `keep` as JSON."""

    def decode(self, text: str) -> Any: ...


class Function:
    """An action in the worker's own process."""

    def __init__(
        self,
        attempt: Attempt,
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        if not callable(fn):
            raise refuse(f"step {name!r}", "given a function and its arguments apart", fn)
        self._attempt = attempt
        self._name = name
        self._fn = fn
        self._codec = step_codec(fn)
        self._call = partial(fn, *args, **kwargs)

    def decode(self, text: str) -> Any:
        return self._codec.decode(text)

    async def run(self, policy: StepPolicy, keep: Keep) -> None:
        """With a `tx`, a plain `def` is called here: a connection may belong to this thread."""
        if is_async(self._fn):
            result = self._call()
        elif caller := waiting_call():
            result = await self._in_caller(caller, policy.timeout)
        elif policy.tx is not None:
            result = self._call()
        else:
            in_thread = asyncio.create_task(self._in_thread(policy.timeout, keep))
            result, error = await self._attempt.side_work.shield(in_thread)
            if error is not None:
                raise contained(error)
            if result is None:
                return
        if inspect.isawaitable(result):
            timed = self._timed(result, policy.timeout) if policy.timeout else result
            result = await unattended(timed)
        await keep(self._encoded(result))

    async def _timed(self, work: Awaitable[Any], timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await work
        except TimeoutError as error:
            if limit.expired():
                raise self._timed_out(timeout) from error
            raise

    async def _in_caller(self, caller: BlockingCall[Any], timeout: float | None) -> Any:
        """On the thread that waits in `step_sync`. There too, an overrun fails when it ends."""
        started = time.monotonic()
        result = await caller.in_caller(partial(contextvars.copy_context().run, self._call))
        if timeout and time.monotonic() - started > timeout and not inspect.isawaitable(result):
            raise self._timed_out(timeout)
        return result

    async def _in_thread(self, timeout: float | None, keep: Keep) -> ThreadResult:
        """Gives the awaitable that the function returned, or None if its result is kept.

        A thread goes on when its handler is cancelled, so its result is kept even then. One that
        overruns fails only when it has ended, so that no later try or compensation overlaps it.
        """
        thread = self._attempt.start_thread(self._call)
        in_time, _ = await asyncio.wait([thread], timeout=timeout)
        result, error = await asyncio.shield(thread)
        if error is None and inspect.isawaitable(result):
            return result, None
        if timeout and not in_time:
            return None, self._timed_out(timeout)
        if error is None:
            await keep(self._encoded(result))
        return None, error

    def _timed_out(self, timeout: float) -> TimeoutError:
        return TimeoutError(f"step {self._name!r} timed out after {timeout:g} s")

    def _encoded(self, result: Any) -> str:
        limit = self._attempt.services.registry.max_payload
        try:
            return check_size(self._codec.encode(result), limit, self._codec.what)
        except Exception as error:  # each retry would repeat the effect, and fail in the same way
            discard = Discard(f"step {self._name!r} returned, but its result is unusable: {error}")
            self._attempt.decide(discard)
            raise discard from error
