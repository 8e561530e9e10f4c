"""Running the providers of one call of a handler, and cleaning up after them."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from queue_runtime.model.providers import Function, Provided, Provider, Providers


@dataclass(repr=False)
class Supply:
    """`on_thread` runs sync code, always on the same thread. `stack` holds the clean-up.

    A provider is told of the handler's error, but cannot suppress it.
    """

    providers: Providers
    overrides: Mapping[Function, Function]
    context: Any
    arguments: Mapping[str, Any]
    on_thread: Callable[[Callable[[], Any]], Awaitable[Any]]
    stack: AsyncExitStack
    _made: dict[Function, Any] = field(default_factory=dict)

    async def values(
        self, provided: Mapping[str, Provided], path: tuple[Function, ...] = ()
    ) -> dict[str, Any]:
        values = {}
        for name, (fn, use_cache) in provided.items():
            provider = self.providers.choose(fn, path, self.overrides)
            if use_cache and provider.fn in self._made:
                values[name] = self._made[provider.fn]
            else:
                values[name] = await self._make(provider, (*path, fn))
                if use_cache:
                    self._made[provider.fn] = values[name]
        return values

    async def _make(self, provider: Provider, path: tuple[Function, ...]) -> Any:
        call = partial(
            provider.fn,
            **await self.values(provider.provided, path),
            **dict.fromkeys(provider.contexts, self.context),
            **{name: self.arguments[name] for name in provider.arguments},
        )
        if provider.yields:
            return await (self._enter if provider.is_async else self._enter_on_thread)(call)
        made = call() if provider.is_async else await self.on_thread(call)
        return await made if inspect.iscoroutine(made) else made

    async def _enter(self, call: Callable[[], Any]) -> Any:
        manager = made = call()
        if not isinstance(made, AbstractAsyncContextManager):
            manager = contextlib.asynccontextmanager(lambda: made)()
        value = await manager.__aenter__()

        async def leave(*exc_info: Any) -> None:
            await manager.__aexit__(*exc_info)

        self.stack.push_async_exit(leave)
        return value

    async def _enter_on_thread(self, call: Callable[[], Any]) -> Any:
        entered = contextlib.ExitStack()

        def enter() -> Any:
            made = call()
            is_manager = isinstance(made, AbstractContextManager)
            return entered.enter_context(
                made if is_manager else contextlib.contextmanager(lambda: made)()
            )

        async def leave(*exc_info: Any) -> None:
            await self.on_thread(partial(entered.__exit__, *exc_info))

        self.stack.push_async_exit(leave)  # first, since a cancel would not stop the thread
        return await self.on_thread(enter)
