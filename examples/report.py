"""Build a sales report in parts: one job for each region, and one that combines them.

    python examples/report.py

It uses QUEUE_RUNTIME_URL, or else a temporary SQLite database.
"""

import asyncio
import logging
import os
from dataclasses import dataclass
from decimal import Decimal

from queue_runtime import ConcurrencyLimit, Context, Discard, Runtime, State

SALES = {
    "north": ["120.50", "80.00"],
    "south": ["42.25"],
    "east": None,
    "west": ["300.00", "19.99", "5.01"],
}

runtime = Runtime(os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///:memory:"))


@dataclass(frozen=True)
class Subtotal:
    region: str
    amount: Decimal


async def list_regions() -> list[str]:
    return list(SALES)


async def publish(text: str) -> None:
    print(text)


@runtime.task(queue="reports", limits=[ConcurrencyLimit("warehouse", 2)])
async def subtotal(region: str) -> Subtotal:
    if (sales := SALES[region]) is None:
        raise Discard("its books are not closed")
    return Subtotal(region, sum(map(Decimal, sales), Decimal()))


@runtime.task(queue="reports", context=True)
async def report(ctx: Context) -> Decimal:
    # This function runs twice: up to the gather, and from the top once the parts are done.
    # The step makes sure that both runs see the same regions.
    regions = await ctx.step("regions", list_regions)
    parts = await ctx.gather("subtotals", map(subtotal.call, regions))

    lines, total = [], Decimal()
    for region, part in zip(regions, parts, strict=True):
        if part.state == State.COMPLETED:
            lines.append(f"{region:6}{part.value.amount:8}")
            total += part.value.amount
        else:
            why = part.errors[-1].message if part.errors else part.state
            lines.append(f"{region:6}left out: {why}")
    await ctx.step("publish", publish, "\n".join(lines))
    return total


async def main() -> None:
    async with runtime.worker():
        handle = await report.enqueue()
        print(f"total {await handle.result():8}")


if __name__ == "__main__":
    logging.getLogger("queue_runtime").setLevel(logging.CRITICAL)  # the report names what failed
    asyncio.run(main())
