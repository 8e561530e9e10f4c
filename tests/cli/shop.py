"""The application that the command line is tested on."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import time
from pathlib import Path

from queue_runtime import ConcurrencyLimit, Context, RateLimit, Runtime, Tasks

logger = logging.getLogger("shop")
tasks = Tasks()


@tasks.task
async def add(a: int, b: int) -> int:
    return a + b


@tasks.task(queue="mail", priority=3)
async def send(to: str) -> None:
    logger.info("sending to %s", to, extra={"shop": "north"})


@tasks.task(max_attempts=1)
async def fail(message: str) -> None:
    raise RuntimeError(message)


@tasks.task(context=True)
async def stepped(ctx: Context) -> object:
    await ctx.step("charge", lambda: "ch_1")
    await ctx.progress(1, 2)
    return ctx.deps


@tasks.task
async def wait_for(path: str) -> int:
    logger.info("waiting")
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return os.getpid()


@tasks.task
async def block_loop() -> None:
    logger.info("blocking")
    time.sleep(120)


@tasks.task
def fork_and_terminate() -> int | None:
    forking = multiprocessing.get_context("fork")
    started = forking.Event()
    child = forking.Process(target=lambda: (started.set(), time.sleep(120)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode


@tasks.task(limits=[ConcurrencyLimit("exports", 3, by="tenant")])
async def export(tenant: str) -> None: ...


@tasks.task(limits=[RateLimit("api", 1, per=3600)])
async def fetch() -> None: ...


tasks.schedule("yearly", add.call(1, 1), cron="0 0 29 2 *")
closed = []


def app():
    runtime = Runtime()
    runtime.include(tasks)
    return runtime


@contextlib.asynccontextmanager
async def lifespan():
    yield {"region": "north"}
    closed.append(True)
