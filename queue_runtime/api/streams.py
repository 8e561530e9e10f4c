"""A stream's stored items as a reader is given them."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from queue_runtime.arguments.payloads import Codec, read
from queue_runtime.client.connections import Connections
from queue_runtime.errors import InvalidInput
from queue_runtime.model.streams import Position, StreamItem, cursor_of, number_in
from queue_runtime.operations.workflows import streams
from queue_runtime.values import check_name, refuse


async def follow(
    connections: Connections, id: int, type: Any, name: str, after: str | None
) -> AsyncIterator[StreamItem[Any]]:
    position = Position(id, check_name(name, "a stream's name"), number_in(after, id))
    codec = _codec(type)
    async with (
        connections.session() as session,
        contextlib.aclosing(session.stream_readers.follow(position)) as pages,
    ):
        async for items in pages:
            for item in items:
                cursor = cursor_of(id, item.number)
                try:
                    value = None if item.value is None else codec.decode(item.value)
                except InvalidInput as error:
                    raise InvalidInput(f"item {cursor!r} of stream {name!r}: {error}") from None
                yield StreamItem(value, cursor, item.step, item.value is None)


def _codec(annotation: Any) -> Codec:
    if isinstance(annotation, str | int):
        raise refuse("a stream's type", "a type; pass name= and after= by name", annotation)
    codec = Codec(annotation, "the value does not fit the reader's type")
    if codec.problem:
        raise InvalidInput(f"no item could fit this type: {codec.problem}")
    return codec


async def latest(
    connections: Connections, id: int, count: int
) -> dict[str, Sequence[StreamItem[Any]]]:
    found = await connections.read(streams.latest(id, count))
    return {
        name: [StreamItem(read(i.value, Any, None), cursor_of(id, i.number), i.step) for i in items]
        for name, items in found.items()
    }
