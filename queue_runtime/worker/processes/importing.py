"""Importing the application in a child process, and bringing `ctx.deps` there.

There `__main__` is not the worker's script.
"""

import asyncio
import contextlib
import functools
import importlib
import io
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from queue_runtime.errors import ConfigurationError

UNGUARDED = 'start the program under `if __name__ == "__main__":`'

_workers_main: dict[str, str] | None = None


def describe_main() -> dict[str, str]:
    """How to import this program's main module, in the terms of `multiprocessing`."""
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    path = getattr(main, "__file__", "")
    return {"init_main_from_path": os.path.abspath(path)} if os.path.isfile(path) else {}


def adopt_main(description: dict[str, str]) -> None:
    """It is imported only if something of it is needed."""
    global _workers_main
    _workers_main = description


def is_child_process() -> bool:
    return _workers_main is not None


def module(name: str) -> ModuleType:
    return _main() if name == "__main__" else importlib.import_module(name)


@functools.cache
def _main() -> ModuleType:
    if not _workers_main:
        raise ConfigurationError("it is defined in an interactive session; move it to a module")

    async def run_script() -> None:
        multiprocessing.spawn.prepare(_workers_main)

    try:
        # Inside a loop, a script with no guard fails at its `asyncio.run`, before it does harm.
        asyncio.run(run_script())
    except RuntimeError as error:
        raise ConfigurationError(f"importing the script ran it ({error}); {UNGUARDED}") from None
    return sys.modules["__main__"]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        module(module_name)
        return super().find_class(module_name, name)


def loads(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


def dumps_or_refusal(value: object) -> bytes | str:
    """The pickle, or why there can be none."""
    try:
        return pickle.dumps(value)
    except Exception as error:
        return str(error)


def dumps(value: object, what: str) -> bytes:
    if isinstance(pickled := dumps_or_refusal(value), str):
        raise ConfigurationError(f"a child process cannot import {what}: {pickled}")
    return pickled


class _Unavailable:
    """Deps that cannot be copied are a mistake only for a handler that uses them."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: object) -> NoReturn:
        raise ConfigurationError(
            f"ctx.deps cannot be copied to a child process ({self._reason}); give"
            " ProcessPool(deps=) a function that makes them there"
        )

    __getattr__ = __getitem__ = __call__ = _refuse


def portable(make: Callable[[], Any] | None, deps: object) -> bytes:
    """A pickled function that gives the deps."""
    if make:
        return dumps(make, "ProcessPool's deps")
    copy = dumps_or_refusal(partial(contextlib.nullcontext, deps))
    return copy if isinstance(copy, bytes) else pickle.dumps(partial(_Unavailable, copy))
