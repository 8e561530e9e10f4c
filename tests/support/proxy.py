"""A loopback link to a Postgres server, which a test can silence or cut."""

import asyncio
import re
import struct
from contextlib import contextmanager

_ENCRYPTION_REQUESTS = (80877103, 80877104)
_COMMITTED = b"Z\0\0\0\x05I"
"""Ready for a query, and in no transaction."""


class Proxy:
    """`async with Proxy(port) as proxy:` serves `proxy.url`. It understands only plain text."""

    def __init__(self, server_port):
        self.is_silent = self.is_refusing = False
        self.round_trips = 0
        """How often a client has spoken since it last heard from the server, on any connection."""
        self._server_port = server_port
        self._connections = set()
        self._trap = None

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(lambda: _Client(self), "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self.url = f"postgresql://postgres@{self.address}/postgres"
        return self

    async def __aexit__(self, *exc_info):
        self._listener.close()
        self.cut()
        await asyncio.sleep(0)  # transports close on the next turn

    def silence(self):
        """Hold everything back, on new connections too, and close nothing."""
        self.is_silent = True
        for connection in self._connections:
            connection.held = connection.held or []

    def resume(self, *, old=True):
        """Deliver what was held. Without `old`, the connections made so far stay silent."""
        self.is_silent = False
        for connection in list(self._connections) if old else ():
            connection.release()

    def deliver_part(self, size):
        """While silent, deliver the start of a reply that is held. Gives whether there was one."""
        for connection in self._connections:
            for index, (action, args) in enumerate(connection.held):
                if action == connection.to_client:
                    action(args[0][:size])
                    connection.held[index] = action, (args[0][size:],)
                    return True
        return False

    def cut(self):
        """Close every connection, losing what was held."""
        for connection in list(self._connections):
            connection.close()

    @contextmanager
    def refusing(self):
        """Close every connection, and each new one too."""
        self.is_refusing = True
        self.cut()
        yield
        self.is_refusing = False

    def lose_reply(self, sql, containing=b""):
        """Let the next transaction that runs `sql`, a pattern, commit, and cut it before the reply.

        Its replies must hold `containing`. Gives a future, which can be cancelled.
        """
        self._trap = _Trap(sql, containing)
        return self._trap.sprung


class _Trap:
    def __init__(self, sql, containing):
        self.sql = re.compile(sql.encode(), re.DOTALL)
        self.containing = containing
        self.sprung = asyncio.get_running_loop().create_future()


class _Client(asyncio.Protocol):
    """One connection. It reads the client's messages to learn which statements are run."""

    def __init__(self, proxy):
        self.held = [] if proxy.is_silent else None
        self._proxy = proxy
        self._client = self._server = None
        self._early = []
        self._unread = bytearray()
        self._started = False
        self._prepared = {}
        self._trap = None
        self._replies = b""
        self._was_answered = True

    def connection_made(self, transport):
        self._client = transport
        self._proxy._connections.add(self)
        self._connecting = asyncio.create_task(self._connect())
        if self._proxy.is_refusing:
            self.close()

    async def _connect(self):
        try:
            self._server, _ = await asyncio.get_running_loop().create_connection(
                lambda: _Server(self), "127.0.0.1", self._proxy._server_port
            )
        except OSError:
            self.carry(self.close)
        else:
            self._server.write(b"".join(self._early))

    def data_received(self, data):
        self.carry(self._to_server, data)

    def connection_lost(self, error):
        self.carry(self.close)

    def carry(self, action, *args):
        action(*args) if self.held is None else self.held.append((action, args))

    def release(self):
        held, self.held = self.held or [], None
        for action, args in held:
            action(*args)

    def close(self):
        self._proxy._connections.discard(self)
        self._connecting.cancel()
        for transport in filter(None, (self._client, self._server)):
            transport.close()

    def _to_server(self, data):
        self._proxy.round_trips += self._was_answered
        self._was_answered = False
        self._unread += data
        for sql in self._statements():
            trap = self._proxy._trap
            if trap and not trap.sprung.done() and trap.sql.search(sql):
                self._trap = trap
        if self._server is None:
            self._early.append(data)
        elif not self._server.is_closing():
            self._server.write(data)

    def to_client(self, data):
        self._was_answered = True
        if trap := self._trap:
            self._replies += data
            if self._replies.endswith(_COMMITTED):
                replies, self._replies, self._trap = self._replies, b"", None
                stored = b"SERROR\0" not in replies and b"ROLLBACK\0" not in replies
                if stored and trap.containing in replies and not trap.sprung.done():
                    trap.sprung.set_result(None)
                    self.close()
        if not self._client.is_closing():
            self._client.write(data)

    def _statements(self):
        """The SQL that the messages which have now arrived in full will run."""
        while len(self._unread) >= 5:
            skip = int(self._started)  # the first messages have no type
            end = skip + struct.unpack_from("!I", self._unread, skip)[0]
            if len(self._unread) < end:
                return
            kind, body = self._unread[:skip], bytes(self._unread[skip + 4 : end])
            del self._unread[:end]
            if not self._started:
                self._started = struct.unpack_from("!I", body)[0] not in _ENCRYPTION_REQUESTS
            elif kind == b"P":
                name, sql, _ = body.split(b"\0", 2)
                self._prepared[name] = sql
            elif kind == b"B":
                yield self._prepared.get(body.split(b"\0", 2)[1], b"")
            elif kind == b"Q":
                yield body


class _Server(asyncio.Protocol):
    def __init__(self, connection):
        self._connection = connection

    def data_received(self, data):
        self._connection.carry(self._connection.to_client, data)

    def connection_lost(self, error):
        self._connection.carry(self._connection.close)
