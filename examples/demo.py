"""Watch jobs succeed, retry, wait and be cancelled, on a temporary SQLite database.

python examples/demo.py               # a few seconds
python examples/demo.py --dashboard   # the dashboard with a live load, until Ctrl-C
"""

import argparse
import asyncio
import contextlib
import logging
import math
import random
import secrets
import signal
import socket
import tempfile
import time

from queue_runtime import (
    ConcurrencyLimit,
    Constant,
    Context,
    Discard,
    JobCancelled,
    JobFailed,
    RateLimit,
    Runtime,
)

runtime = Runtime()

# The tour


@runtime.task
async def add(a: int, b: int) -> int:
    return a + b


@runtime.task(context=True, backoff=Constant(0.3))
async def fetch_rates(ctx: Context) -> float:
    if ctx.job.attempt < 3:
        raise ConnectionError("the rates server is busy")
    return 1.08


@runtime.task(max_attempts=2, backoff=Constant(0.3))
async def parse_date(text: str) -> None:
    raise ValueError(f"{text!r} is not a date")


@runtime.task
async def reindex() -> None:
    await asyncio.sleep(3600)


@runtime.task(context=True)
async def publish(ctx: Context, title: str) -> str:
    words = await ctx.step("count words", lambda: len(title.split()))
    editor = await ctx.wait("approval", str, timeout=3 * 86400)
    await ctx.sleep("cool off", 0.5)
    return f"{words} words, approved by {editor}"


async def tour() -> None:
    async with runtime.events() as events, runtime.worker():

        async def narrate(until: str) -> None:
            async for event in events:
                if job := event.job:
                    what = event.type.removeprefix("job_")
                    why = job.errors[-1].message if what in ("failed", "discarded") else ""
                    print(
                        f"  job {job.id} {job.kind}, attempt {job.attempt}: {what}  {why}".rstrip()
                    )
                    if what == until:
                        return

        print("A job succeeds")
        total = await add.enqueue(2, 3)
        await narrate(until="completed")
        print(f"  result: {await total.result()}")

        print("\nA job fails twice, and is retried until it succeeds")
        rates = await fetch_rates.enqueue()
        await narrate(until="completed")
        print(f"  result: {await rates.result()}")

        print("\nA job runs out of attempts, and is kept with its errors")
        date = await parse_date.enqueue("yesterday")
        await narrate(until="discarded")
        try:
            await date.result()
        except JobFailed as error:
            print(f"  result() raises JobFailed: {error}")

        print("\nA workflow waits for an approval, and holds no worker meanwhile")
        article = await publish.enqueue("Jobs that wait")
        await narrate(until="suspended")
        print(f"  {await runtime.jobs.explain(article.id)}")
        print("  The approval is sent. The job runs again, sleeps a moment, and ends.")
        await article.signal("approval", "the editor")
        await narrate(until="completed")
        print(f"  result: {await article.result()}")

        print("\nA running job is cancelled")
        endless = await reindex.enqueue()
        await narrate(until="started")
        await endless.cancel()
        await narrate(until="cancelled")
        try:
            await endless.result()
        except JobCancelled as error:
            print(f"  result() raises JobCancelled: {error}")

    print("\nTo watch a busy queue in your browser: make dashboard")


# The dashboard's load: a small shop

TENANTS = ["north", "south", "west"]


async def work_for(seconds: float) -> None:
    await asyncio.sleep(seconds * random.uniform(0.5, 1.5))


@runtime.task(queue="mail", max_attempts=3, backoff=Constant(15))
async def send_receipt(order: int, to: str) -> None:
    await work_for(0.8)
    if "@" not in to:
        raise Discard("the address has no @; edit the job and retry it")
    if random.random() < 0.08:
        raise TimeoutError("the mail server did not answer")


@runtime.task(queue="webhooks", max_attempts=2, backoff=Constant(1))
async def deliver_webhook(tenant: str, event: str) -> int:
    await work_for(0.4)
    if tenant == "west" and random.random() < 0.2:
        raise ConnectionError("502 Bad Gateway")
    return 200


@runtime.task(queue="payments", context=True, limits=[RateLimit("gateway", 1, per=1, burst=3)])
async def checkout(ctx: Context, order: int, cents: int) -> str:
    async def call(service: str) -> str:
        await work_for(0.7)
        return f"{service}-{secrets.token_hex(3)}"

    await ctx.step("reserve stock", call, "stock")
    charge = await ctx.step("charge card", call, "charge")
    if ctx.job.attempt == 1 and random.random() < 0.2:
        raise ConnectionError("the courier hung up")  # the retry does not charge again
    await ctx.step("book courier", call, "parcel")
    return charge


@runtime.task(queue="reports", context=True, limits=[ConcurrencyLimit("exports", 2, by="tenant")])
async def export_month(ctx: Context, tenant: str, month: int) -> int:
    for day in range(1, 31):
        await work_for(0.2)
        ctx.progress(day, 30)
    return random.randrange(1000, 9000)


@runtime.task(queue="reports", context=True)
async def yearly_report(ctx: Context, tenant: str) -> int:
    months = await ctx.gather("months", [export_month.call(tenant, n) for n in range(1, 13)])
    return sum(month.value for month in months)


async def shop() -> None:
    """Orders come in waves, so the charts have a shape."""
    await yearly_report.enqueue("south")
    await send_receipt.enqueue(1000, "customer.example.com")
    await publish.enqueue("Send me a signal from my page")
    await reindex.using(paused=True).enqueue()
    for order in range(1001, 1_000_000):
        tenant = random.choice(TENANTS)
        to = f"customer{order}{'.' if random.random() < 0.01 else '@'}example.com"
        await send_receipt.using(tags=[tenant]).enqueue(order, to)
        await deliver_webhook.using(group=tenant).enqueue(tenant, "order.created")
        if order % 3 == 0:
            await checkout.enqueue(order, random.randrange(500, 20_000))
        if order % 20 == 0:
            reminder = await send_receipt.using(delay=300, tags=["reminder"]).enqueue(order, to)
            if order % 60 == 0:
                await reminder.cancel()
        await asyncio.sleep(random.expovariate(2 + math.sin(time.time() / 90)))


async def dashboard() -> None:
    import uvicorn

    from queue_runtime.dashboard import create_app

    runtime.schedule("north-report", yearly_report.call("north"), every=45)
    runtime.schedule("west-report", yearly_report.call("west"), cron="30 2 * * *")
    token = secrets.token_urlsafe(16)
    server = uvicorn.Server(uvicorn.Config(create_app(runtime, token=token), log_level="warning"))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)  # uvicorn raises it again once it has stopped

    queues = {"default": 5, "mail": 3, "payments": 5, "reports": 5, "webhooks": 5}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with runtime.worker(queues, grace=0), asyncio.TaskGroup() as group:
            load = group.create_task(shop())
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}&minutes=15"
            print(f"The dashboard is at {address}\nCtrl-C stops it.", flush=True)
            await server.serve([listener])
            load.cancel()


async def main() -> None:
    parser = argparse.ArgumentParser(description="Run some jobs on a temporary SQLite database.")
    parser.add_argument("--dashboard", action="store_true", help="serve it with a live load")
    options = parser.parse_args()
    logging.getLogger("queue_runtime").setLevel(logging.CRITICAL)  # these failures are on purpose
    with tempfile.TemporaryDirectory(prefix="queue-runtime-demo-") as folder:
        async with runtime.open(f"sqlite:///{folder}/jobs.db"):
            await (dashboard() if options.dashboard else tour())


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
