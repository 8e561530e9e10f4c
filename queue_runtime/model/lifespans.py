"""Calling the application's function that makes `ctx.deps`."""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any


async def entered(make: Callable[[], Any], stack: AsyncExitStack) -> Any:
    """What a function gives is awaited or entered, as a lifespan would be."""
    if inspect.isasyncgenfunction(make):
        make = contextlib.asynccontextmanager(make)
    elif inspect.isgeneratorfunction(make):
        make = contextlib.contextmanager(make)
    made = make()
    if isinstance(made, AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made
