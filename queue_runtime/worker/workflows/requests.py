"""A request as its handler sees it."""

import typing
from collections.abc import Awaitable, Callable
from typing import Any, Generic

from typing_extensions import TypeVar

from queue_runtime.arguments.payloads import check_size, encode
from queue_runtime.errors import InvalidInput
from queue_runtime.model.workflows.records import Record, StepKind
from queue_runtime.values import MAX_NAME_LENGTH, refuse, storable
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.blocking import sync_form

T = TypeVar("T", default=Any, covariant=True)


class Request(Generic[T]):
    """What `ctx.wait(name, Request[T])` gives: the `value` of an `ask`, to be replied to once.

    If a plain signal brought the value, nobody waits for the reply.
    """

    def __init__(
        self, value: T, wait: Record, attempt: Attempt, store: Callable[[Record], Awaitable[None]]
    ) -> None:
        self.value = value
        self._wait = wait
        self._attempt = attempt
        self._store = store
        self._has_reply = False

    async def reply(self, value: Any = None) -> None:
        """Give the asker this value. It is stored like a step, so a replay sends nothing."""
        what = f"the reply to {self._wait.name!r}"
        limit = self._attempt.services.registry.max_payload
        await self._reply(StepKind.REPLY, check_size(encode(value, what), limit, what))

    reply_sync = sync_form(reply)

    async def reject(self, reason: str) -> None:
        """Have the asker's `ask` raise `InvalidInput`, with this reason."""
        if not isinstance(reason, str):
            raise refuse("a request's reason for rejection", "a string", reason)
        await self._reply(StepKind.REJECT, encode(storable(reason, 2_000), "a reason"))

    reject_sync = sync_form(reject)

    async def _reply(self, kind: StepKind, text: str) -> None:
        wait = self._wait
        if self._has_reply:
            raise InvalidInput(f"the request of {wait.name!r} has its reply already")
        self._has_reply = True
        if wait.request:
            name = f"{wait.name[: MAX_NAME_LENGTH - 20]} (reply {wait.request[:8]})"
            await self._store(Record(name, kind, result=text, request=wait.request))

    def __repr__(self) -> str:
        return f"Request({self._wait.signal!r})"


def is_request(annotation: Any) -> bool:
    return annotation is Request or typing.get_origin(annotation) is Request


def value_type(annotation: Any) -> Any:
    """The type that a wait asks its signal's value to have."""
    return (*typing.get_args(annotation), Any)[0] if is_request(annotation) else annotation
