"""One set of connections for all that use a database on one event loop, in whichever schema."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from .pool import Pool
from .reserve import Reserve
from .server import Connection, Server


class Shared:
    def __init__(self, server: Server) -> None:
        self.pool = Pool(server)
        self.reserve = Reserve(self.pool)
        self.users = 0
        self.listens_through: Connection | None = None
        """A connection to a pooler that has been seen to pass notifications on."""
        self.listening_failed_at = -math.inf


_open: WeakValueDictionary[object, Shared] = WeakValueDictionary()


def join(server: Server) -> Shared:
    key = _key(server)
    if (shared := _open.get(key)) is None:
        shared = _open[key] = Shared(server)
    shared.users += 1
    return shared


async def leave(shared: Shared) -> None:
    shared.users -= 1
    if not shared.users:
        _open.pop(_key(shared.pool.server), None)
        await shared.pool.close()


@asynccontextmanager
async def joined(server: Server) -> AsyncIterator[Shared]:
    shared = join(server)
    try:
        yield shared
    finally:
        await leave(shared)


def _key(server: Server) -> object:
    address = server.address
    settings = (address.hosts, address.pooled, address.connect_timeout)
    return asyncio.get_running_loop(), settings, frozenset(address.options.items())
