"""Running a handler that has `Depends` parameters: its providers, and cleaning up after them."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from queue_runtime.arguments.providers import Function, Provided, Provider, Providers
from queue_runtime.errors import InvalidInput
from queue_runtime.model.control_flow import Discard
from queue_runtime.sync.threads import ThreadResult
from queue_runtime.worker.attempt.attempt import Attempt, Stop
from queue_runtime.worker.attempt.handler import (
    Suspension,
    awaited,
    result_of_thread,
    until_suspended,
)


@dataclass(repr=False)
class Resolver:
    """`on_thread` runs sync code, always on the same thread. `stack` holds the clean-up.

    A provider is told of the handler's error, but cannot suppress it.
    """

    providers: Providers
    overrides: Mapping[Function, Function]
    context: Any
    arguments: Mapping[str, Any]
    on_thread: Callable[[Callable[[], Any]], Awaitable[Any]]
    stack: AsyncExitStack
    made: list[Any] = field(default_factory=list)
    _cached: dict[tuple[Function, str | None], Any] = field(default_factory=dict)
    _first: AsyncExitStack = field(default_factory=AsyncExitStack)
    """The clean-up of the providers with `scope="function"`."""

    async def for_handler(self) -> dict[str, Any]:
        try:
            return await self.values(self.providers.provided)
        finally:
            self.stack.push_async_exit(self._first)

    async def values(
        self, provided: Mapping[str, Provided], path: tuple[Function, ...] = ()
    ) -> dict[str, Any]:
        values = {}
        for name, (fn, use_cache, scope) in provided.items():
            provider = self.providers.choose(fn, path, self.overrides)
            if use_cache and (provider.fn, scope) in self._cached:
                values[name] = self._cached[provider.fn, scope]
            else:
                values[name] = await self._make(provider, (*path, fn), scope)
                self.made.append(values[name])
                if use_cache:
                    self._cached[provider.fn, scope] = values[name]
        return values

    async def _make(self, provider: Provider, path: tuple[Function, ...], scope: str | None) -> Any:
        try:
            arguments = provider.keywords(self.arguments)
        except InvalidInput as error:  # as when the task's own do not decode, no retry could help
            raise Discard(str(error)) from None
        call = partial(
            provider.fn,
            **await self.values(provider.provided, path),
            **dict.fromkeys(provider.contexts, self.context),
            **arguments,
        )
        if provider.yields:
            enter = self._enter if provider.is_async else self._enter_on_thread
            return await enter(call, self._first if scope else self.stack)
        made = call() if provider.is_async else await self._sharing_variables(call)
        return await made if inspect.iscoroutine(made) else made

    async def _enter(self, call: Callable[[], Any], stack: AsyncExitStack) -> Any:
        manager = made = call()
        if not isinstance(made, AbstractAsyncContextManager):
            manager = contextlib.asynccontextmanager(lambda: made)()
        value = await manager.__aenter__()

        async def leave(*exc_info: Any) -> None:
            await manager.__aexit__(*exc_info)

        stack.push_async_exit(leave)
        return value

    async def _enter_on_thread(self, call: Callable[[], Any], stack: AsyncExitStack) -> Any:
        entered = contextlib.ExitStack()

        def enter() -> Any:
            made = call()
            is_manager = isinstance(made, AbstractContextManager)
            return entered.enter_context(
                made if is_manager else contextlib.contextmanager(lambda: made)()
            )

        async def leave(*exc_info: Any) -> None:
            await self.on_thread(partial(entered.__exit__, *exc_info))

        stack.push_async_exit(leave)  # first, since a cancel would not stop the thread
        return await self._sharing_variables(enter)

    async def _sharing_variables(self, call: Callable[[], Any]) -> Any:
        """The context variables that a sync provider sets are for async code to see too."""

        def run() -> tuple[Any, dict[ContextVar[Any], Any]]:
            before = copy_context()
            return call(), _changed_since(before)

        made, changed = await self.on_thread(run)
        for variable, value in changed.items():
            variable.set(value)
        return made


_Errand = tuple[Callable[[], Any], dict[ContextVar[Any], Any], Future[ThreadResult]]
_UNSET = object()


def _changed_since(before: Context) -> dict[ContextVar[Any], Any]:
    return {v: now for v, now in copy_context().items() if before.get(v, _UNSET) is not now}


async def call_with_providers(
    attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Async code runs in the attempt's task, and all sync code on one thread.

    So a provider can open a connection that belongs to a thread, for a plain `def` to use.
    """
    signature = attempt.definition.signature
    async with _OneThread(attempt) as thread, contextlib.AsyncExitStack() as stack:
        resolver = Resolver(
            signature.providers,
            attempt.services.registry.overrides,
            args[0] if attempt.definition.context else attempt.services.make_context(attempt),
            signature.for_providers(attempt.rows[0].args),
            thread.run,
            stack,
        )
        handle = partial(_handle, attempt, resolver, thread, args, kwargs)
        result = await until_suspended(attempt, handle)
        _raise_if_overruled(attempt)
        return result


async def _handle(
    attempt: Attempt,
    resolver: Resolver,
    thread: "_OneThread",
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    values = await resolver.for_handler()
    attempt.provided = resolver.made
    if attempt.phase.should_stop():  # the stop came while a provider had the thread
        raise asyncio.CancelledError
    call = attempt.definition.signature.with_provided(args, kwargs, values)
    if attempt.definition.in_thread:
        return await awaited(attempt, await thread.run(call))
    return await call()


def _raise_if_overruled(attempt: Attempt) -> None:
    """The handler returned, but that will not count, so its providers must not commit."""
    phase = attempt.phase
    is_overruled = phase.interrupted or phase.has_timed_out or phase.stopped is Stop.LOST
    if is_overruled and phase.should_stop():
        raise asyncio.CancelledError
    if isinstance(attempt.decided, BaseException):
        raise attempt.decided
    if attempt.must_roll_back and attempt.decided:
        raise Suspension


class _OneThread:
    """A thread that is taken at the first call, and kept until the block ends.

    Its calls share their context variables, and see those that the task sets meanwhile.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._calls: SimpleQueue[_Errand | None] = SimpleQueue()
        self._variables = copy_context()
        self._thread: asyncio.Future[ThreadResult] | None = None

    async def __aenter__(self) -> "_OneThread":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._calls.put(None)
        if self._thread:
            await self._wait_for(self._thread)

    async def run(self, fn: Callable[[], Any]) -> Any:
        self._thread = self._thread or self._attempt.start_thread(self._serve)
        answer: Future[ThreadResult] = Future()
        self._calls.put((fn, self._changed_variables(), answer))
        return await self._wait_for(_first_of(asyncio.wrap_future(answer), self._thread))

    def _changed_variables(self) -> dict[ContextVar[Any], Any]:
        before, self._variables = self._variables, copy_context()
        return _changed_since(before)

    async def _wait_for(self, work: asyncio.Future[ThreadResult]) -> Any:
        if self._attempt.phase.is_over:  # the worker has left, and the thread ends by itself
            raise asyncio.CancelledError
        return await result_of_thread(self._attempt, work)

    def _serve(self) -> None:
        while errand := self._calls.get():
            fn, variables, answer = errand
            for variable, value in variables.items():
                variable.set(value)
            result: ThreadResult
            try:
                result = fn(), None
            except BaseException as error:
                result = None, error
            answer.set_result(result)


def _first_of(*futures: asyncio.Future[ThreadResult]) -> asyncio.Future[ThreadResult]:
    """The thread ends with calls unanswered if one of its wrappers fails."""
    first: asyncio.Future[ThreadResult] = asyncio.get_running_loop().create_future()

    def finish(future: asyncio.Future[ThreadResult]) -> None:
        if not first.done():
            first.set_result(future.result())

    for future in futures:
        future.add_done_callback(finish)
    return first
