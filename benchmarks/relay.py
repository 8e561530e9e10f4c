"""Puts Postgres a network away: a process on loopback that holds back all that passes through it.

Threads do the waiting, since an event loop's timers are only good to a millisecond.
"""

import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from urllib.parse import urlsplit

import asyncpg


@contextmanager
def far_away(url, round_trip_ms):
    """The URL of the same database, by way of a relay."""
    server = urlsplit(url)
    command = sys.executable, "-m", "benchmarks.relay", str(server.port), str(round_trip_ms / 2000)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline())
            yield server._replace(netloc=f"{server.username}@127.0.0.1:{port}").geturl()
        finally:
            process.kill()


async def round_trip_ms(url):
    """What one statement really takes, which is a little more than the relay's delay."""
    connection, times = await asyncpg.connect(url), []
    for _ in range(50):
        start = time.monotonic()
        await connection.execute("SELECT 1")
        times.append(time.monotonic() - start)
    await connection.close()
    return statistics.median(times) * 1000


def receive(source, under_way, delay):
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            under_way.put((time.monotonic() + delay, chunk))
    under_way.put(None)


def deliver(sink, under_way):
    with suppress(OSError):
        for due, chunk in iter(under_way.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


def serve(port, delay):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, sink in (ends, ends[::-1]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            under_way = SimpleQueue()
            threading.Thread(target=receive, args=(source, under_way, delay)).start()
            threading.Thread(target=deliver, args=(sink, under_way)).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
