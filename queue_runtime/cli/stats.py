"""`stats` and `tasks`."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import click

from queue_runtime import DatabaseUnavailable, Figures, Runtime, State, TaskActivity
from queue_runtime.cli.commands import Command, opened, wants_json
from queue_runtime.cli.output import console, note, print_table, show_list, table
from queue_runtime.cli.parameters import duration
from queue_runtime.cli.queues import survey
from queue_runtime.cli.terminal import json_of, span, text_of
from queue_runtime.values import counted

if TYPE_CHECKING:
    from rich.table import Table

_MINUTES = 5


@click.command(cls=Command)
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--interval", type=duration, default="2s", show_default=True, help="For --watch.")
def stats(watch: bool, interval: float) -> None:
    """Show jobs by queue and state, and recent throughput."""
    if not interval:
        raise click.BadParameter("it must be longer than 0", param_hint="--interval")
    with contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext():
        asyncio.run(_show(interval if watch else None))


async def _show(interval: float | None) -> None:
    async with opened() as runtime:
        if interval and sys.stdout.isatty() and not wants_json():
            await _show_live(_readings(runtime, interval))
            return
        async for reading in _readings(runtime, interval):
            if wants_json():
                click.echo(json_of(reading))
                continue
            click.echo(_headline(reading))
            if reading["queues"]:
                print_table(_table(reading))


async def _show_live(readings: AsyncIterator[dict[str, Any]]) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    with Live(console=console(), auto_refresh=False) as live:
        async for reading in readings:
            live.update(Group(Text(_headline(reading)), _table(reading)), refresh=True)


async def _readings(runtime: Runtime[Any], interval: float | None) -> AsyncIterator[dict[str, Any]]:
    yield await _read(runtime)
    while interval:
        await asyncio.sleep(interval)
        try:
            yield await _read(runtime)
        except DatabaseUnavailable as error:
            note(f"No reading: {error}")


async def _read(runtime: Runtime[Any]) -> dict[str, Any]:
    minutes = await runtime.database.activity(_MINUTES)
    workers = await runtime.workers.list()
    started = sum(minute.started for minute in minutes)
    waited = sum(minute.started * (minute.mean_wait or 0) for minute in minutes)
    return {
        "at": await runtime.database.now(),
        "workers": len(workers),
        "leader": next((worker.id for worker in workers if worker.is_leader), None),
        "recent": {
            "since": minutes[0].minute,
            "started": started,
            "completed": sum(minute.completed for minute in minutes),
            "failed": sum(minute.failed for minute in minutes),
            "mean_wait": waited / started if started else None,
        },
        "queues": await survey(runtime, final=True),
    }


def _headline(reading: dict[str, Any]) -> str:
    recent = reading["recent"]
    wait = f", mean wait {text_of(span(recent['mean_wait']))}" if recent["started"] else ""
    return (
        f"{text_of(reading['at'])}, {counted(reading['workers'], 'worker')}."
        f" Since {recent['since']:%H:%M}: {recent['completed']:,} completed,"
        f" {recent['failed']:,} failed{wait}."
    )


def _table(reading: dict[str, Any]) -> "Table":
    """The eight states do not fit in 80 columns, so those that are not in use are left out."""
    queues = reading["queues"]
    used = {state for queue in queues for state, count in queue["counts"].items() if count}
    shown = [state for state in State if state in {*used, State.AVAILABLE, State.RUNNING}]
    return table(
        {
            "queue": queue["name"] + (" (paused)" if queue["paused"] else ""),
            **{state.value: queue["counts"][state] for state in shown},
            "oldest": span(queue["oldest_wait"]),
        }
        for queue in queues
    )


@click.command(cls=Command)
@click.argument("kinds", nargs=-1, metavar="[KIND]...")
@click.option("--last", type=duration, default="15m", show_default=True, help="Up to a day.")
@click.option("--history", is_flag=True, help="Show the period part by part.")
async def tasks(kinds: tuple[str, ...], last: float, history: bool) -> None:
    """Show each task's throughput, failures, wait and run time, now and earlier."""
    if not 60 <= last <= 86400:
        raise click.BadParameter("it must be from 1m to 1d", param_hint="--last")
    async with opened() as runtime:
        found = await runtime.database.task_activity(
            round(last / 60), kinds=kinds or None, history=history
        )
    if wants_json():
        click.echo(json_of(found))
    else:
        lines = [line for task in found for line in _lines_of(task)]
        show_list(lines, dict, "No task has run in that time, or in the day before.")


def _lines_of(task: TaskActivity) -> list[dict[str, object]]:
    def line(when: str, figures: Figures) -> dict[str, object]:
        share = figures.failed_share
        return {
            "task": task.kind,
            "when": when,
            "completed": figures.completed,
            "per minute": round(figures.per_minute, 2),
            "failed": None if share is None else f"{share:.0%}",
            "wait": span(figures.mean_wait),
            "median": span(figures.median),
            "p95": span(figures.p95),
        }

    return [
        line("now", task.now),
        *([line("earlier", task.earlier)] if task.earlier else []),
        *(line(f"{part.since:%H:%M}Z", part) for part in task.history),
    ]
