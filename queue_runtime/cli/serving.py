"""One worker process, from importing the application to its exit."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import click

from queue_runtime import Event, Health, ProcessPool, Runtime, Shards, ShardsWorker, Worker
from queue_runtime.cli import log_lines
from queue_runtime.cli.apps import load_app, load_deps, load_runtime
from queue_runtime.cli.commands import binding
from queue_runtime.cli.stopping import Stopping, Urgency

logger = logging.getLogger("queue_runtime.cli")

HEARTBEAT_INTERVAL = 0.5

_Worker: TypeAlias = Worker | ShardsWorker


@dataclass(frozen=True)
class Orders:
    """All that a worker process needs to know, as JSON values."""

    app: str
    url: str | None
    queues: dict[str, int] | None
    options: dict[str, Any]
    pool: dict[str, Any]
    deps: str | None
    until_idle: bool
    log_format: str
    log_level: str
    log_jobs: bool
    host: str
    metrics_port: int | None

    @property
    def process_pool(self) -> ProcessPool:
        """Its child processes load the application as this process does."""
        deps = partial(load_deps, self.deps) if self.deps else None
        return ProcessPool(**self.pool, runtime=partial(load_runtime, self.app), deps=deps)


def serve(orders: Orders, stopping: Stopping, heartbeat: Callable[[Health], None]) -> None:
    app = load_app(orders.app, orders.url)

    async def main() -> None:
        try:
            await _work(app, orders, stopping, heartbeat)
        finally:
            stopping.exit_soon()  # asyncio waits for ever for a handler that ignores cancellation

    with log_lines.after_the_applications():
        asyncio.run(main())


async def _work(
    app: Runtime[Any] | Shards,
    orders: Orders,
    stopping: Stopping,
    heartbeat: Callable[[Health], None],
) -> None:
    async with AsyncExitStack() as stack:
        runtimes = list(app.runtimes.values()) if isinstance(app, Shards) else [app]
        if isinstance(app, Runtime):
            await stack.enter_async_context(app.open(orders.url))
        deps = await stack.enter_async_context(load_deps(orders.deps)) if orders.deps else None
        if orders.metrics_port is not None:
            await stack.enter_async_context(_metrics(runtimes, orders.host, orders.metrics_port))
        for runtime in runtimes if orders.log_jobs else ():
            await stack.enter_async_context(_logging_jobs(runtime))
        if stopping.urgency:
            return
        worker: _Worker = await stack.enter_async_context(
            app.worker(orders.queues, deps=deps, process_pool=orders.process_pool, **orders.options)
        )
        heartbeat(worker.health())
        for helper in (_keep_reporting(worker, heartbeat), _obey(worker, stopping, orders)):
            stack.callback(asyncio.create_task(helper).cancel)
        await worker.wait(until_idle=orders.until_idle)
        await worker.stop()


async def _keep_reporting(worker: _Worker, heartbeat: Callable[[Health], None]) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL)
        heartbeat(worker.health())


async def _obey(worker: _Worker, stopping: Stopping, orders: Orders) -> None:
    await stopping.reached(Urgency.DRAIN)
    logger.info("draining for up to %g s; signal again to stop now", orders.options["grace"])
    async with asyncio.TaskGroup() as group:
        group.create_task(worker.stop())
        await stopping.reached(Urgency.NOW)
        logger.info("stopping now")
        await worker.stop(0)


@contextlib.asynccontextmanager
async def _metrics(runtimes: list[Runtime[Any]], host: str, port: int) -> AsyncIterator[None]:
    from prometheus_client import start_http_server

    from queue_runtime.prometheus import Metrics

    try:
        metrics = Metrics()
    except ValueError:
        raise click.ClickException(
            "the application makes its own Metrics(), so leave out --metrics-port"
        ) from None
    with binding(host, port):
        server, _ = start_http_server(port, host)
    logger.info("metrics are on port %d", server.server_port)
    async with AsyncExitStack() as stack:
        for runtime in runtimes:
            await stack.enter_async_context(metrics.watch(runtime))
        yield


@contextlib.asynccontextmanager
async def _logging_jobs(runtime: Runtime[Any]) -> AsyncIterator[None]:
    async def log(events: AsyncIterator[Event]) -> None:
        async for event in events:
            if job := event.job:
                took = "" if event.duration is None else f" after {event.duration:.3f} s"
                fields = {f"job_{f}": getattr(job, f) for f in ("id", "kind", "attempt", "queue")}
                logger.info("%s%s", event.type.removeprefix("job_"), took, extra=fields)
            elif event.lost:
                logger.warning("%d events were not logged", event.lost)

    async with runtime.events(buffer=100_000) as events:
        logging_all = asyncio.create_task(log(events))
        yield
    await logging_all
