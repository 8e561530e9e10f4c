"""A worker process. Once it has started, nothing here restarts or helps it."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from functools import partial

from queue_runtime import DatabaseUnavailable
from tests.chaos.application import (
    IS_RELEASE,
    Application,
    PlannedFailure,
    runtime_of_child,
    told_to_stop,
)


def is_unplanned(record):
    text = record.getMessage()
    return PlannedFailure.__name__ not in text and "as planned" not in text


async def main():
    app = Application()
    logging.root.handlers[0].addFilter(is_unplanned)
    queues = {"default": 40, "gated": 20, f"probe-{os.getpid()}": 1}
    options = dict(app.settings.worker)
    if not IS_RELEASE:
        from queue_runtime import ProcessPool

        options["process_pool"] = ProcessPool(1, runtime=partial(runtime_of_child, os.getpid()))
    stop = asyncio.create_task(told_to_stop())
    async with AsyncExitStack() as stack:
        worker = None
        while not (worker or stop.done()):
            try:
                worker = await stack.enter_async_context(app.runtime.worker(queues, **options))
            except DatabaseUnavailable as error:
                logging.warning("could not start: %s", error)
                await asyncio.sleep(0.2)
        reported = None
        while not stop.done():
            if (faults := worker.health().faults) != reported:
                app.ledger.write("health", reported := faults)
            await asyncio.wait([stop], timeout=0.1)


if __name__ == "__main__":
    asyncio.run(main())
