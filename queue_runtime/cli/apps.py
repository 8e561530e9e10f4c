"""Importing the application, and the extras that a command needs."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import reduce
from types import ModuleType
from typing import Any

import click

from queue_runtime import Runtime, Shards
from queue_runtime.arguments.functions import entered
from queue_runtime.errors import how_to_install


def load_runtime(reference: str) -> Runtime[Any]:
    if isinstance(found := load_app(reference), Shards):
        raise click.ClickException(f"{reference} has several runtimes, and this needs just one")
    return found


def load_app(reference: str, url: str | None = None) -> Runtime[Any] | Shards:
    """A runtime, a mapping of them, or a function that makes either. The default is `runtime`."""
    found = load(reference if ":" in reference else f"{reference}:runtime")
    if callable(found):
        try:
            found = found()
        except Exception as error:
            raise click.ClickException(f"calling {reference} failed: {describe(error)}") from None
    if isinstance(found, Mapping):
        found = Shards(found)
    if not isinstance(found, Runtime | Shards):
        raise click.ClickException(f"{reference} is a {type(found).__name__}, not a Runtime")
    if isinstance(found, Shards) and url:
        raise click.ClickException(
            f"each runtime of {reference} has its own database, so leave out --url;"
            " those that name none read QUEUE_RUNTIME_URL"
        )
    return found


def load(reference: str) -> Any:
    name, _, attribute = reference.partition(":")
    if not (name and attribute):
        raise click.ClickException(f"{reference!r} must have the form module:attribute")
    module = _import(name.removeprefix("./").removesuffix(".py").replace("/", "."))
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        runtimes = [key for key, value in vars(module).items() if isinstance(value, Runtime)]
        hint = f"; its runtime is {name}:{runtimes[0]}" if runtimes else ""
        raise click.ClickException(f"module {name!r} has no {attribute!r}{hint}") from None


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # a console script does not have it
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            message = f"no module named {name!r} in {os.getcwd()} or on Python's path"
        else:
            message = f"importing {name!r} failed: {describe(error)}"
        raise click.ClickException(message) from None


def describe(error: Exception) -> str:
    """The application's error and the line of its own code that led to it, on one line."""
    ours = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(importlib.__file__), "<")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise click.ClickException(f"this needs the {extra} extra: {how_to_install(extra)}")


@asynccontextmanager
async def load_deps(reference: str) -> AsyncIterator[object]:
    deps = load(reference)
    async with AsyncExitStack() as stack:
        try:
            deps = await entered(deps, stack) if callable(deps) else deps
        except Exception as error:
            raise click.ClickException(f"calling {reference} failed: {describe(error)}") from None
        yield deps
