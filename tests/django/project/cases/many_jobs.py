"""A worker runs many jobs that use the ORM, and this prints what became of its connections.

With "restart" it waits halfway for a line on its input, by which time the server has restarted.
"""

import asyncio
import json
import sys
import threading

import django

django.setup()

from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from django.db.backends.signals import connection_created  # noqa: E402
from shop import tasks  # noqa: E402
from shop.models import Order  # noqa: E402

from queue_runtime import DatabaseUnavailable  # noqa: E402
from queue_runtime.django import runtime  # noqa: E402

JOBS, CONCURRENCY, RESTARTS = int(sys.argv[1]), int(sys.argv[2]), "restart" in sys.argv
KINDS = [tasks.ship, tasks.ship_async, tasks.ship_in_steps, tasks.ship_once]
opened = {}


def note(connection, **signal):
    """Holding each connection keeps the garbage collector from hiding a leak."""
    opened[id(connection.connection)] = connection.connection


def is_open(raw):
    try:
        raw.cursor().close()
    except Exception:
        return False
    return True


async def work():
    async with runtime.worker(concurrency=CONCURRENCY, poll_interval=0.2) as worker:
        if RESTARTS:
            while await runtime.jobs.count(states=["completed"]) < JOBS // 10:
                await asyncio.sleep(0.01)
            print("restart now", flush=True)
            await asyncio.to_thread(sys.stdin.readline)
        while not await finished():
            await worker.wait(until_idle=True)


async def finished():
    await asyncio.sleep(0.05)
    try:
        return not await runtime.jobs.counts(final=False)
    except DatabaseUnavailable:
        return False


call_command("migrate", verbosity=0)
orders = Order.objects.bulk_create(Order() for _ in range(JOBS))
runtime.enqueue_many_sync(KINDS[n % len(KINDS)].call(order.pk) for n, order in enumerate(orders))
connection.close()
connection_created.connect(note)
asyncio.run(work())
connection_created.disconnect(note)

pool = getattr(connection, "pool", None)
stats = pool.get_stats() if pool else {}
jobs = runtime.jobs.list_sync(limit=JOBS)
report = {
    "opened": len(opened),
    "left_open": 0 if pool else sum(map(is_open, opened.values())),
    "kept_from_pool": stats.get("pool_size", 0) - stats.get("pool_available", 0),
    "completed": sum(job.state == "completed" for job in jobs),
    "shipped": Order.objects.filter(state="shipped").count(),
    "failed_attempts": sum(len(job.errors) for job in jobs),
    "threads": threading.active_count(),
}
print(json.dumps(report))
