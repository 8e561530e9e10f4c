"""What a step calls: its function and arguments, and what can be told from them."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from queue_runtime.arguments.functions import is_async
from queue_runtime.arguments.payloads import Codec
from queue_runtime.arguments.signature import step_codec
from queue_runtime.model.workflows.history import fingerprint
from queue_runtime.values import refuse
from queue_runtime.worker.workflows.wrappers import defaults_of

_SCALARS = frozenset({int, str, float, bool, type(None)})


_Nature: TypeAlias = tuple[Codec, bool, str]
"""The codec of a function's result, whether it is async, and its name in a fingerprint."""
_natures: WeakKeyDictionary[FunctionType, _Nature] = WeakKeyDictionary()


def _nature(fn: Callable[..., Any]) -> _Nature:
    inner = partial(fn).func
    name = getattr(inner, "__qualname__", None)
    if not isinstance(name, str):
        name = type(inner).__qualname__
    elif name.endswith("<lambda>"):
        name = " ".join(getattr(getattr(inner, "__code__", None), "co_names", ()))
    return step_codec(fn), is_async(fn), name


class Function:
    """What a step calls, and with what."""

    def __init__(
        self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        if not callable(fn):
            raise refuse(f"step {name!r}", "given a function and its arguments apart", fn)
        plain = fn.__func__ if type(fn) is MethodType else fn
        is_plain = False
        if type(plain) is FunctionType and plain.__closure__ is None:
            nature = _natures.get(plain) or _natures.setdefault(plain, _nature(plain))
            is_plain = plain is fn and not kwargs
        else:
            nature = _nature(fn)
        self.codec, self.is_async, self._name = nature
        self.call = partial(fn, *args, **kwargs)  # which takes in a `partial` that it is given
        given = *args, *defaults_of(fn)
        self.is_self_contained = is_plain and _SCALARS.issuperset(map(type, given))
        """Most steps are plain functions of numbers and text, which can reach no connection."""

    @property
    def values(self) -> list[object]:
        call = self.call
        owner = getattr(call.func, "__self__", None)
        return [*call.args, *call.keywords.values(), *defaults_of(call.func), owner]

    def fingerprint(self, provided: Sequence[object]) -> str:
        arguments: Iterable[tuple[int | str, object]] = enumerate(self.call.args)
        if self.call.keywords:
            arguments = chain(arguments, self.call.keywords.items())
        if provided:
            arguments = [a for a in arguments if all(a[1] is not value for value in provided)]
        return fingerprint(self._name, arguments)

    def refers_to(self, value: object) -> bool:
        """Whether it is an argument, a variable from around the function, or a field of either."""
        near = self.values
        for cell in getattr(self.call.func, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is not set yet
                near.append(cell.cell_contents)
        fields = [field for one in near for field in getattr(one, "__dict__", {}).values()]
        return any(value is one for one in (*near, *fields))
