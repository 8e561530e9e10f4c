"""A shop with an order saga and a subscription, whose money stays right whatever is cut short.

    queue-runtime worker examples.saga_shop &
    python -m examples.saga_shop order 4711      # then: packed 4711, or cancel 4711
    python -m examples.saga_shop subscribe 7     # then: unsubscribe 7
    python -m examples.saga_shop books

Kill the worker at any point, even with `kill -9`, and start it again. The bank, the warehouse and
the courier are a file of their own, so nothing that they do commits with the queue.
"""

import asyncio
import os
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from queue_runtime import Context, Continue, Job, Runtime, SignalTimeout, Unique

runtime = Runtime(os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///shop.db"))
PRICE, MONTHLY_FEE, MONTH = 2500, 900, timedelta(days=30)


# The outside world. Like a real payment provider, it has each deal opened, and then settled.


def _books(sql: str, *values: object) -> list[Any]:
    path = os.environ.get("SHOP_BOOKS", "books.db")
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as books:
        books.execute(
            "CREATE TABLE IF NOT EXISTS deals (key PRIMARY KEY, party, subject, amount, state)"
        )
        return books.execute(sql, values).fetchall()


def open_deal(key: str, party: str, subject: str, amount: int) -> str:
    """Nothing moves yet. A key that is sent again gives the same deal."""
    _books("INSERT OR IGNORE INTO deals VALUES (?, ?, ?, ?, 'open')", key, party, subject, amount)
    return key


def settle(deal: str) -> None:
    _books("UPDATE deals SET state = 'settled' WHERE key = ? AND state = 'open'", deal)


def void(deal: str) -> None:
    """Takes back what was settled, and keeps the deal from being settled later."""
    _books("UPDATE deals SET state = 'void' WHERE key = ?", deal)


def totals() -> dict[tuple[str, str], int]:
    sql = "SELECT party, subject, sum(amount) FROM deals WHERE state = 'settled' GROUP BY 1, 2"
    return {(party, subject): amount for party, subject, amount in _books(sql)}


def screen_for_fraud(order: int) -> None:
    print(f"Order {order} looks honest.")


# The shop


@runtime.task
def take_back(deal: str) -> None:
    void(deal)


async def deal_with(ctx: Context, party: str, subject: str, amount: int) -> None:
    """The undo is stored before anything moves, so not even a crash comes between the two."""
    key = ctx.idempotency_key(party)
    undoable = ctx.using(undo=take_back.call)
    deal = await undoable.step(f"open {party}", open_deal, key, party, subject, amount)
    await ctx.step(f"settle {party}", settle, deal)


@runtime.task(context=True, unique=Unique(by=["order"]), deadline=timedelta(days=30))
async def fulfil(ctx: Context, order: int) -> None:
    await deal_with(ctx, "warehouse", f"order {order}", 1)
    if await ctx.patched("screening"):
        await ctx.step("screen", screen_for_fraud, order)
    await deal_with(ctx, "bank", f"order {order}", PRICE)
    await ctx.wait("packed")
    await deal_with(ctx, "courier", f"order {order}", 1)


@fulfil.on_cancel
async def apologise(job: Job) -> None:
    print(f"Order {job.args['order']} will not be shipped, and anything paid is being refunded.")


fulfil.on_discard(apologise)


@runtime.task(context=True, unique=Unique(by=["user"]))
async def subscription(ctx: Context, user: int, months_paid: int = 0) -> int:
    """`Continue` drops the undos, so a month that has been counted is never refunded."""
    if months_paid:
        with suppress(SignalTimeout):
            await ctx.wait("unsubscribe", timeout=MONTH)
            return months_paid
    await deal_with(ctx, "bank", f"user {user}", MONTHLY_FEE)
    raise Continue(subscription.call(user, months_paid + 1))


async def main(command: str, number: str = "0") -> None:
    order, user = fulfil.by_key(order=int(number)), subscription.by_key(user=int(number))
    match command:
        case "order":
            print(await fulfil.enqueue(int(number)))
        case "packed":
            await order.signal("packed", key="packed")
        case "cancel":
            print(await order.cancel())
        case "subscribe":
            print(await subscription.enqueue(int(number)))
        case "unsubscribe":
            await user.signal("unsubscribe")
        case "books":
            for (party, subject), amount in totals().items():
                print(f"{party:<10}{subject:<14}{amount:>6}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3] or ["help"]))
