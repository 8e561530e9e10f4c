"""Calling a handler in this process: through its middleware, in the attempt's task or a thread."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from queue_runtime.errors import InvalidInput
from queue_runtime.model import generations
from queue_runtime.model.control_flow import Discard
from queue_runtime.sync.threads import ThreadResult
from queue_runtime.worker.attempt.attempt import Attempt, Stage

Caller: TypeAlias = Callable[[Attempt, Sequence[Any], Mapping[str, Any]], Awaitable[Any]]
"""Calls the handler alone. If that takes a context, it is the first of the arguments."""


class Suspension(BaseException):
    """Unwinds a handler whose job will wait. `except Exception` does not catch it."""


class Contained(Exception):
    """Carries a `SystemExit` or the like, which would end the event loop if a task raised it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__} was raised")
        self.error = self.__cause__ = error


def contained(error: BaseException) -> BaseException:
    is_fatal = issubclass(type(error), SystemExit | KeyboardInterrupt | GeneratorExit)
    return Contained(error) if is_fatal else error


def call_in_task(
    attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Awaitable[Any]:
    attempt.handler_task = asyncio.current_task()
    return attempt.definition.fn(*args, **kwargs)  # type: ignore[no-any-return]


async def call_in_thread(attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    thread = attempt.start_thread(partial(attempt.definition.fn, *args, **kwargs))
    result = await result_of_thread(attempt, thread)
    return None if result is None else await awaited(attempt, result)


def through_middleware(
    caller: Caller, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Awaitable[Any]:
    """Middleware always runs in the attempt's task, and a stop cancels it."""
    if not (attempt.definition.context or attempt.services.registry.around):
        if caller is not call_in_task:
            return caller(attempt, args, kwargs)
        attempt.handler_task = attempt.phase.task  # which costs less than asking asyncio
        return attempt.definition.fn(*args, **kwargs)  # type: ignore[no-any-return]
    context = attempt.services.make_context(attempt)
    if attempt.definition.context:
        args = (context, *args)
    call: Callable[[], Awaitable[Any]]
    call = partial(until_suspended, attempt, partial(caller, attempt, args, kwargs))
    for around in reversed(attempt.services.registry.around):
        call = partial(around, context, _ignoring_arguments(call))
    if attempt.may_have_kept_signals:
        call = partial(_after, context._replay.adopt_kept_signals, call)
    return _after(context._replay.load, call) if attempt.may_have_history else call()


async def _after(first: Callable[[], Awaitable[None]], call: Callable[[], Awaitable[Any]]) -> Any:
    await first()
    return await call()


async def until_suspended(attempt: Attempt, call: Callable[[], Awaitable[Any]]) -> Any:
    """A suspension or a `Continue` ends normally, so that middleware and providers commit."""
    try:
        result = await call()
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        if continues(attempt, error):
            await _end_flow(attempt, None)
            return None
        await _end_flow(attempt, error)
        if not was_suspended(attempt):
            if (safe := contained(error)) is error:
                raise
            raise safe from error  # middleware may have called from a task of its own
        return None
    await _end_flow(attempt, None)
    return result


def was_suspended(attempt: Attempt) -> bool:
    """Whether what the handler has raised only unwinds it, for an outcome that is decided."""
    return not (isinstance(attempt.decided, BaseException | None) or attempt.phase.interrupted)


def continues(attempt: Attempt, error: BaseException) -> bool:
    """Whether the error is a `Continue`. The handler then counts as having returned."""
    if not (asked := generations.asked_for(error)):
        return False
    job, limit = attempt.rows[0], attempt.services.registry.max_payload
    try:
        attempt.continued = generations.next_generation(job, attempt.definition, asked.call, limit)
    except InvalidInput as refusal:
        attempt.decide(Discard(f"its Continue was refused: {refusal}"))
    return True


async def _end_flow(attempt: Attempt, error: BaseException | None) -> None:
    """Steps that outlive the handler finish while they still have what providers give them."""
    if attempt.flow:
        attempt.flow.handler_ended(error)
        if attempt.phase.stopped:
            attempt.side_work.cancel_steps()
        while attempt.has_side_work and not attempt.phase.is_over:
            await asyncio.wait(attempt.side_work.under_way)


async def result_of_thread(attempt: Attempt, thread: asyncio.Future[ThreadResult]) -> Any:
    """A thread cannot be cancelled, so the attempt lasts as long as it does."""
    attempt.phase.enter(Stage.IN_THREAD)
    try:
        result, error = await attempt.side_work.shield(thread)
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
