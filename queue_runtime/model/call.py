"""A call of a task, as a value."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self, Unpack

from typing_extensions import TypeVar

from queue_runtime.arguments import payloads
from queue_runtime.errors import InvalidInput
from queue_runtime.model.definition import Definition
from queue_runtime.model.options import BaseCall, CallOptions, Options, columns_of
from queue_runtime.values import check_name, refuse

R = TypeVar("R", default=Any, covariant=True)


class Call(BaseCall, Generic[R]):
    """A job that is not enqueued yet: a kind, arguments and options. It never changes.

    `task.call(...)` makes one. `Call("kind", {"a": 1})` needs no task; if the runtime that
    enqueues it knows the kind, that task's options and annotations apply.
    """

    __slots__ = ("_args", "_children", "_definition", "_options")

    _args: str
    _children: "tuple[Call[Any], ...]"
    _definition: Definition | None
    _options: Options

    def __init__(
        self, kind: str, args: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> None:
        self._options = Options({"kind": check_name(kind, "kind"), **columns_of(_no_tx(options))})
        self._args = encode_arguments(args if args is not None else {}, kind)
        self._definition = None
        self._children = ()

    @property
    def kind(self) -> str:
        return self._options.row.kind

    @property
    def queue(self) -> str:
        return self._options.row.queue

    @property
    def args(self) -> dict[str, Any]:
        """The arguments by name, as plain JSON values."""
        return dict(payloads.read(self._args, dict, {}))

    @property
    def tags(self) -> list[str]:
        return list(payloads.read(self._options.row.tags, list, []))

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(payloads.read(self._options.row.metadata, dict, {}))

    @property
    def headers(self) -> dict[str, str]:
        return dict(payloads.read(self._options.row.headers, dict, {}))

    @property
    def children(self) -> "tuple[Call[Any], ...]":
        return self._children

    def using(self, **options: Unpack[CallOptions]) -> Self:
        """A copy with these options replaced."""
        changed = copy.copy(self)
        changed._options = self._options.using(_no_tx(options))
        return changed

    def with_children(self, *children: "Call[Any] | Iterable[Call[Any]]") -> Self:
        """A copy that runs once these calls, given singly or in iterables, are final."""
        changed = copy.copy(self)
        for given in children:
            changed._children += calls_in(given if isinstance(given, Iterable) else [given])
        return changed

    def prepared(self, *, is_scheduled: bool) -> "Call[Any]":
        """What is stored for this call. A library's subclass may put work off until then.

        It is not asked when a flow replays a child that has started. A schedule stores one call for
        all of its ticks.
        """
        return self

    def __repr__(self) -> str:
        return f"Call({self.kind!r}, queue={self.queue!r})"


def call_of(definition: Definition, options: Options, args: str) -> Call[Any]:
    """A call whose parts are already checked."""
    call: Call[Any] = Call.__new__(Call)
    call._definition, call._options, call._args, call._children = definition, options, args, ()
    return call


def calls_in(calls: object) -> tuple[Call[Any], ...]:
    if not isinstance(calls, Iterable):
        raise refuse("calls", "an iterable of calls", calls)
    checked = tuple(calls)
    for call in checked:
        if not isinstance(call, Call):
            raise refuse("a job to enqueue", "a Call, as made by task.call(...)", call)
    return checked


def encode_arguments(args: object, kind: str) -> str:
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        found = "one with other keys" if isinstance(args, Mapping) else f"a {type(args).__name__}"
        raise InvalidInput(
            f"arguments of {kind!r} must be a mapping of names to values, not {found}"
        )
    return payloads.encode(dict(args), f"arguments of {kind!r}")


def _no_tx(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if "tx" in options:
        raise InvalidInput(TX_ON_CALL)
    return options


TX_ON_CALL = "a Call never carries a transaction; pass tx= to runtime.enqueue or enqueue_many"
