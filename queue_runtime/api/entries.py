"""`runtime.entries`: a small key-value store in the queue's database."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from queue_runtime import values
from queue_runtime.client.connections import Connections
from queue_runtime.driver import Access
from queue_runtime.operations import entries
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration

Item = TypeVar("Item")
Result = TypeVar("Result")

_GET = BatchedOperation(entries.get, lambda _: Access.READ)
_PUT = BatchedOperation(entries.put, lambda _: Access.ONE_WRITE)
_ADD = BatchedOperation(entries.add)


class Entries:
    """Text by name, for what a library built on the queue must keep under ids of its own.

    An entry is deleted soon after its `keep`, which each write renews. Concurrent calls share a
    statement. A write joins a transaction that is given as `tx`; it joins Django's `atomic()` only
    on SQLite, where it could not commit apart.
    """

    def __init__(self, connections: Connections, max_payload: int) -> None:
        self._connections = connections
        self._max_payload = max_payload

    async def get(self, names: Iterable[str]) -> dict[str, str]:
        """The named entries that exist. For an entry with members, the value is their number."""
        asked = _names(names)
        if self._joined(None) is not None:
            return (await self._connections.read(entries.get([asked])))[0]
        return await self._connections.briefly(lambda s: s.entry_reader.submit(_GET, asked))

    get_sync = sync_form(get)

    async def put(
        self,
        name: str,
        value: str,
        *,
        keep: Duration | None,
        final: bool = False,
        tx: object = None,
    ) -> None:
        """A value that is `final` stays, whatever is put after it."""
        put = entries.Put(
            *entries.checked(name, value, keep, self._max_payload), 1 if final else None
        )
        await self._write(_PUT, put, tx)

    put_sync = sync_form(put)

    async def add(
        self, name: str, member: str, value: str, *, keep: Duration | None, tx: object = None
    ) -> int:
        """Set one member's value, and give how many members the entry then has."""
        name, value, micros = entries.checked(name, value, keep, self._max_payload)
        add = entries.Add(name, entries.check_name(member), value, micros)
        return await self._write(_ADD, add, tx)

    add_sync = sync_form(add)

    async def members(self, name: str) -> dict[str, str]:
        return await self._connections.read(entries.members(entries.check_name(name)))

    members_sync = sync_form(members)

    async def delete(self, names: Iterable[str], *, tx: object = None) -> None:
        work = partial(entries.delete, _names(names))
        if (tx := self._joined(tx)) is not None:
            await self._connections.write(work, tx)
        else:
            await self._connections.briefly(lambda session: session.store.write(work))

    delete_sync = sync_form(delete)

    def _joined(self, tx: object) -> object:
        if tx is None and not self._connections.bind().has_one_writer:
            return None
        return self._connections.joined(tx)

    async def _write(self, how: BatchedOperation[Item, Result], item: Item, tx: object) -> Result:
        if (tx := self._joined(tx)) is not None:
            return (await self._connections.write(partial(how.operation, [item]), tx))[0]
        return await self._connections.briefly(lambda s: s.entry_writer.submit(how, item))


def _names(names: Iterable[str]) -> Sequence[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise values.refuse("names", "a list of entries' names", names)
    return list(map(entries.check_name, names))
