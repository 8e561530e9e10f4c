"""Where a handler runs. Whatever it does there, an executor gives an ending."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from queue_runtime.sync.threads import ThreadResult, on_event_loop
from queue_runtime.worker.attempt.attempt import Attempt, Stage
from queue_runtime.worker.attempt.results import Ending, Raised, Returned, contained


class Executor:
    """Runs an `async def` in the attempt's own task. A subclass overrides `call`.

    Middleware always runs in that task, and a stop cancels it.
    """

    def call(
        self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Awaitable[Any]:
        """The handler alone. If it takes a context, that is first in `args`."""
        if attempt.definition.context:
            attempt.handler_task = asyncio.current_task()
        return attempt.definition.fn(*args, **kwargs)  # type: ignore[no-any-return]

    async def run(self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ending:
        try:
            if attempt.definition.context or attempt.services.registry.around:
                return Returned(await self._through_middleware(attempt, args, kwargs))
            return Returned(await self.call(attempt, args, kwargs))
        except KeyboardInterrupt:  # on the loop's thread, this is the host's Ctrl-C
            raise
        except BaseException as error:
            if not (on_event_loop() and asyncio.current_task() is attempt.phase.task):
                raise  # the loop has gone, and the garbage collector is closing this coroutine
            return Raised(error)

    def _through_middleware(
        self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Awaitable[Any]:
        context = attempt.services.make_context(attempt)
        if attempt.definition.context:
            args = (context, *args)
        call: Callable[[], Awaitable[Any]] = partial(self._innermost, attempt, args, kwargs)
        for around in reversed(attempt.services.registry.around):
            call = partial(around, context, _ignoring_arguments(call))
        return call()

    async def _innermost(
        self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return await until_suspended(attempt, partial(self.call, attempt, args, kwargs))


class ThreadExecutor(Executor):
    """Runs a plain `def`."""

    async def call(self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        thread = attempt.start_thread(partial(attempt.definition.fn, *args, **kwargs))
        result = await result_of_thread(attempt, thread)
        return None if result is None else await awaited(attempt, result)


async def until_suspended(attempt: Attempt, call: Callable[[], Awaitable[Any]]) -> Any:
    """A suspension ends normally, so that middleware and providers commit what the steps wrote."""
    try:
        return await call()
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        if isinstance(attempt.verdict, BaseException | None) or attempt.phase.interrupted:
            if (safe := contained(error)) is error:
                raise
            raise safe from error  # middleware may have called from a task of its own


async def result_of_thread(attempt: Attempt, thread: asyncio.Future[ThreadResult]) -> Any:
    """A thread cannot be cancelled, so the attempt lasts as long as it does."""
    attempt.phase.enter(Stage.IN_THREAD)
    try:
        result, error = await attempt.side_work.hold(thread)
    finally:
        attempt.phase.enter(Stage.IN_TASK)
    if error is not None:
        raise contained(error)
    return result


async def awaited(attempt: Attempt, result: Any) -> Any:
    """A plain decorator around an `async def` has only made the coroutine. It runs here."""
    if not inspect.isawaitable(result):
        return result
    if attempt.phase.should_stop():
        if inspect.iscoroutine(result):
            result.close()
        raise asyncio.CancelledError
    attempt.handler_task = asyncio.current_task()
    return await result


def _ignoring_arguments(call: Callable[[], Any]) -> Callable[..., Any]:
    """So that `call_next(ctx)`, a habit from web frameworks, works as well as `call_next()`."""
    return lambda *_: call()
