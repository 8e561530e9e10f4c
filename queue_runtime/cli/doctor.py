"""`doctor`."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import click

from queue_runtime import QueueError, Runtime, WorkerInfo
from queue_runtime.cli.commands import Command, plain_runtime
from queue_runtime.cli.output import show_list
from queue_runtime.cli.terminal import counted, span, text_of


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "warning", "problem"]
    detail: str


@click.command(cls=Command)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
async def doctor(strict: bool) -> None:
    """Look for what stops or slows jobs. Fails if it finds a problem."""
    findings = [finding async for finding in _examine(plain_runtime())]
    show_list(findings, Finding._asdict, "")
    failing = ("problem", "warning") if strict else ("problem",)
    if bad := [finding for finding in findings if finding.state in failing]:
        more = f" (and {len(bad) - 1} more)" if bad[1:] else ""
        raise click.ClickException(f"{bad[0].detail}{more}")


async def _examine(runtime: Runtime[Any]) -> AsyncIterator[Finding]:
    check = "schema"
    try:
        async with runtime:
            status = await runtime.database.status()
            yield Finding(check, "ok", f"version {status.version} at {runtime.database.url}")
            for check, examine in _CHECKS.items():
                healthy, faults = await examine(runtime)
                for state, detail in faults or [("ok", healthy)]:
                    yield Finding(check, state, detail)
    except QueueError as error:
        yield Finding(check, "problem", str(error))


_Faults = list[tuple[Literal["ok", "warning", "problem"], str]]
_Result = tuple[str, _Faults]
"""What to say if there are no faults, and the faults."""


async def _database(runtime: Runtime[Any]) -> _Result:
    faults: _Faults = [("warning", warning) for warning in await runtime.database.warnings()]
    return "no known risk in its version, and no old transaction", faults


async def _notifications(runtime: Runtime[Any]) -> _Result:
    delay = await runtime.database.notification_delay(5)
    if delay is not None:
        return f"one arrived in {text_of(span(delay))}", []
    silence = (
        "a notification did not arrive, so jobs wait for the next poll;"
        " behind a pooler, give workers Runtime(listen_url=) with a direct connection"
    )
    return "", [("warning", silence)]


async def _workers(runtime: Runtime[Any]) -> _Result:
    workers = await runtime.workers.list()
    faults: _Faults = []
    if not workers:
        faults.append(("warning", "no worker is alive"))
    elif not any(worker.can_lead for worker in workers):
        faults.append(("problem", "no worker may lead, so nothing delayed or scheduled will run"))
    return f"{len(workers)} alive", faults


async def _served(runtime: Runtime[Any]) -> _Result:
    unserved = _unserved(await runtime.jobs.waiting(), await runtime.workers.list())
    return "a live worker serves each waiting job", [("problem", text) for text in unserved]


def _unserved(waiting: dict[tuple[str, str], int], workers: Sequence[WorkerInfo]) -> Iterator[str]:
    abandoned: Counter[str] = Counter()
    for (queue, kind), count in waiting.items():
        serving = [worker for worker in workers if queue in worker.queues]
        if not serving:
            abandoned[queue] += count
        elif not any(kind in worker.kinds for worker in serving):
            yield f"no worker on queue {queue!r} has the task {kind!r} ({counted(count, 'job')})"
    for queue, count in abandoned.items():
        yield f"no worker serves queue {queue!r} ({counted(count, 'job')})"


async def _pauses(runtime: Runtime[Any]) -> _Result:
    stopped = [
        *(f"queue {q.name!r} is paused" for q in await runtime.queues.list() if q.paused),
        *(f"schedule {s.name!r} is paused" for s in await runtime.schedules.list() if s.paused),
        *(
            f"limit {limit.name!r} is halted"
            for limit in await runtime.limits.list()
            if limit.overridden and not (limit.limit or limit.rate)
        ),
    ]
    return "no queue, schedule or limit is stopped", [("warning", text) for text in stopped]


_CHECKS = {
    "database": _database,
    "notifications": _notifications,
    "workers": _workers,
    "jobs": _served,
    "pauses": _pauses,
}
