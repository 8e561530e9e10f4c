"""Deliver webhooks to each customer in order, and no faster than that customer accepts them.

    python examples/webhooks.py

It uses QUEUE_RUNTIME_URL, or else a temporary SQLite database. The endpoints are simulated.
"""

import asyncio
import logging
import os
from dataclasses import dataclass, field

from queue_runtime import Context, Discard, Exponential, RateLimit, Runtime


@dataclass(frozen=True)
class Event:
    customer: str
    number: int


@dataclass
class Endpoints:
    """Stands in for an HTTP client. Globex is down for one request, and rejects one event."""

    trouble: dict[Event, int] = field(
        default_factory=lambda: {Event("globex", 2): 503, Event("globex", 4): 400}
    )

    async def post(self, event: Event) -> int:
        await asyncio.sleep(0.01)
        status = self.trouble.pop(event, 200)
        print(f"{event.customer} event {event.number}: {status}")
        return status


runtime = Runtime[Endpoints](os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///:memory:"))


@runtime.task(
    queue="webhooks",
    context=True,
    limits=[RateLimit("webhooks", 10, per=1, burst=2, by="event.customer")],
    backoff=Exponential(0.2),
    timeout=10,
)
async def deliver(ctx: Context[Endpoints], event: Event) -> None:
    status = await ctx.deps.post(event)
    if status >= 500:
        raise ConnectionError(f"HTTP {status}")  # this customer's later events wait for the retry
    if status >= 400:
        raise Discard(f"HTTP {status}")  # they go on, and this one is kept for inspection


async def main() -> None:
    events = [Event(customer, number) for number in range(1, 6) for customer in ("acme", "globex")]
    async with runtime.worker(deps=Endpoints()):
        handles = await runtime.enqueue_many(
            deliver.using(group=f"customer:{event.customer}").call(event) for event in events
        )
        results = await asyncio.gather(*(h.result() for h in handles), return_exceptions=True)
    print(f"delivered {results.count(None)} of {len(events)}")


if __name__ == "__main__":
    logging.getLogger("queue_runtime").setLevel(logging.CRITICAL)  # the failures are printed above
    asyncio.run(main())
