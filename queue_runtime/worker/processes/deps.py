"""A child's `ctx.deps`: made there by a function, or else a copy of the worker's."""

import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from queue_runtime.errors import ConfigurationError
from queue_runtime.worker.processes.importing import dumps, dumps_or_refusal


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
