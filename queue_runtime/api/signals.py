"""Sending signals and requests, to a job by its id or to a flow by its unique key."""

from functools import partial
from types import UnionType
from typing import Any, TypeAlias

from typing_extensions import TypeVar

from queue_runtime.arguments.payloads import codec_for_type, json_text
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.client.session import Session
from queue_runtime.errors import InvalidInput
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import by_key
from queue_runtime.operations.workflows import signals
from queue_runtime.operations.workflows.signals import Message
from queue_runtime.values import Duration, seconds

ASK_TIMEOUT = 30

T = TypeVar("T", default=Any)
ReplyType: TypeAlias = type[T] | UnionType | None


class Sender:
    """Outside a transaction, what is sent at the same time shares a commit."""

    def __init__(self, connections: Connections, registry: Registry) -> None:
        self._connections = connections
        self._registry = registry

    def message(self, name: str, value: Any, key: str | None = None) -> Message:
        return signals.message(name, value, key, self._registry.max_payload)

    def starting(self, message: Message, address: Address, start: Call[Any] | None) -> Message:
        """The message with the job to enqueue if the flow has none to read it."""
        if start is None:
            return message
        (new_job,) = self._registry.builder.build_all(calls_in([start]))
        if address.given is None:  # or else the database knows the task's key
            address.check_start(new_job.row)
        if new_job.after:
            raise InvalidInput("start= cannot have `after`, since it may be enqueued much later")
        return message._replace(start=json_text(new_job))

    async def to_job(self, id: int, message: Message, tx: object) -> Row:
        if (tx := self._connections.joined(tx)) is not None:
            return await self._connections.write(partial(signals.send, id, message), tx)
        return await self._connections.briefly(lambda s: s.enqueuer.signal(id, message))

    async def to_flow(
        self, address: Address, message: Message, keep: int, tx: object
    ) -> by_key.Sent:
        if (tx := self._connections.joined(tx)) is not None:
            return await self._connections.write(partial(by_key.send, address, message, keep), tx)
        return await self._connections.briefly(
            lambda session: session.enqueuer.signal_by_key(address, message, keep)
        )

    async def ask(
        self, to: int | Address, message: Message, type: ReplyType[T], timeout: Duration | None
    ) -> T:
        """Send the message as a request, and give its reply."""
        annotation, what = Any if type is None else type, f"the reply to {message.name!r}"
        codec = codec_for_type(annotation, what, of="a reply", other_arguments="timeout=")
        limit = None if timeout is None else seconds(timeout, "timeout")
        async with self._connections.session() as session:
            stored = await session.replies.ask(partial(_send_request, session, to), message, limit)
        reply: T = codec.decode(stored)
        return reply


async def _send_request(session: Session, to: int | Address, request: Message) -> Row:
    if isinstance(to, int):
        return await session.enqueuer.signal(to, request)
    sent = await session.enqueuer.signal_by_key(to, request, keep=None)
    assert sent.job
    return sent.job
