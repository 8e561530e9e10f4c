"""Carrying a handler's exception from a child to the worker, for its `on_error` hooks."""

import contextlib
import multiprocessing  # noqa: F401  (it lets the worker find the classes of its own script)
import pickle
from collections.abc import Callable

from queue_runtime.errors import QueueError
from queue_runtime.model.row import Failure


class RemoteTraceback(Exception):
    """The cause of such an error. Its text is the traceback in the child."""


class _Bare:
    """Unpickles as an error's class and message, without a call of its own `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._parts = type(error), str(error)

    def __reduce__(self) -> tuple[Callable[..., BaseException], tuple[object, ...]]:
        return _bare, self._parts


def _bare(cls: type[BaseException], message: str) -> BaseException:
    return cls.__new__(cls, message)


def pack(error: BaseException) -> list[bytes]:
    """The forms of the error that can be pickled, the fullest first."""
    forms = []
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            forms.append(pickled)
    with contextlib.suppress(Exception):
        forms.append(pickle.dumps(_Bare(error)))
    return forms


def unpack(forms: list[bytes], failure: Failure) -> BaseException:
    error: BaseException = QueueError(failure.message)
    for form in forms:
        with contextlib.suppress(Exception):
            error = pickle.loads(form)
            break
    with contextlib.suppress(Exception):
        error.__cause__ = RemoteTraceback(f"\n{failure.traceback}")
    return error
