"""`doctor`."""

from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

import click

from queue_runtime import QueueError, Runtime
from queue_runtime.cli.commands import Command, plain_runtime
from queue_runtime.cli.output import show_list
from queue_runtime.cli.terminal import span, text_of

NOTIFICATION_PATIENCE = 5


class Line(NamedTuple):
    check: str
    state: Literal["ok", "warning", "problem"]
    detail: str


@click.command(cls=Command)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
async def doctor(strict: bool) -> None:
    """Look for what stops or slows jobs. Fails if it finds a problem."""
    findings = [finding async for finding in _examine(plain_runtime())]
    show_list(findings, Line._asdict, "")
    failing = ("problem", "warning") if strict else ("problem",)
    if bad := [finding for finding in findings if finding.state in failing]:
        more = f" (and {len(bad) - 1} more)" if bad[1:] else ""
        raise click.ClickException(f"{bad[0].detail}{more}")


async def _examine(runtime: Runtime[Any]) -> AsyncIterator[Line]:
    check = "schema"
    try:
        async with runtime:
            status = await runtime.database.status()
            yield Line(check, "ok", f"version {status.version} at {runtime.database.url}")
            check = "notifications"
            yield await _notifications(runtime)
            check = "database"
            findings = await runtime.database.check(thorough=True)
            healthy = {
                "database": "no known risk in its version, and no old transaction",
                "workers": f"{len(await runtime.workers.list())} alive",
                "jobs": "a live worker serves each waiting job",
                "pauses": "no queue, schedule or limit is stopped",
                "limits": "each waiting job can get its tokens",
                "tasks": "none has become much slower, or has begun to fail",
            }
    except QueueError as error:
        yield Line(check, "problem", str(error))
        return
    for check, fine in healthy.items():
        faults = [Line(check, f.state, f.detail) for f in findings if f.check == check]
        for line in faults or [Line(check, "ok", fine)]:
            yield line


async def _notifications(runtime: Runtime[Any]) -> Line:
    delay = await runtime.database.notification_delay(NOTIFICATION_PATIENCE)
    if delay is not None:
        return Line("notifications", "ok", f"one arrived in {text_of(span(delay))}")
    silence = (
        "a notification did not arrive, so jobs wait for the next poll;"
        " behind a pooler, give workers Runtime(listen_url=) with a direct connection"
    )
    return Line("notifications", "warning", silence)
