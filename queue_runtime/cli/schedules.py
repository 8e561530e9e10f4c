"""`schedules`."""

from datetime import date
from typing import Any

import click

from queue_runtime import Call, Schedule
from queue_runtime.cli.commands import Group, app_option, opened
from queue_runtime.cli.enqueue import report
from queue_runtime.cli.output import say, show_list
from queue_runtime.cli.parameters import arguments, duration, given, time
from queue_runtime.cli.terminal import text_of
from queue_runtime.values import counted


@click.group(cls=Group, invoke_without_command=True)
def schedules() -> None:
    """List, pause, trigger, backfill and define schedules."""


@schedules.command("list")
async def list_schedules() -> None:
    """List the schedules."""
    async with opened() as runtime:
        show_list(await runtime.schedules.list(), _row, "No schedules.")


def _row(one: Schedule) -> dict[str, object]:
    return {
        "name": one.name,
        "kind": one.kind,
        "when": f"{one.cron} {one.tz}" if one.cron else f"every {text_of(one.every)}",
        "state": "paused" if one.paused else "active" if one.active else "inactive",
        "source": "code" if one.declared else "database",
        "next": one.next_run_at,
        "last": one.last_run_at,
    }


@schedules.command()
@click.argument("name")
@click.argument("kind")
@click.argument("args", type=arguments, required=False)
@click.option("--cron", help="Five fields, such as '30 2 * * *'.")
@click.option("--every", type=duration, help="An interval, in place of --cron.")
@click.option("--tz", default="UTC", show_default=True, help="The time zone of --cron.")
@click.option(
    "--missed",
    type=click.Choice(["once", "skip", "all"]),
    default="once",
    show_default=True,
    help="What to do about ticks that passed with no worker.",
)
@click.option("--queue", "-q", help="The queue of its jobs.")
@app_option
async def put(
    name: str,
    kind: str,
    args: dict[str, Any] | None,
    queue: str | None,
    app: str | None,
    **timetable: Any,
) -> None:
    """Create or replace a schedule that lives in the database."""
    if (timetable["cron"] is None) == (timetable["every"] is None):
        raise click.UsageError("give either --cron or --every")
    async with opened(app) as runtime:
        call = Call(kind, args, **given({"queue": queue}))
        schedule = await runtime.schedules.put(name, call, **timetable)
    say(schedule, f"Schedule {name} next runs at {text_of(schedule.next_run_at)}.")


@schedules.command()
@click.argument("name")
async def pause(name: str) -> None:
    """Skip a schedule's ticks until it is resumed."""
    async with opened() as runtime:
        say(await runtime.schedules.pause(name), f"Schedule {name} is paused.")


@schedules.command()
@click.argument("name")
async def resume(name: str) -> None:
    """Let a paused schedule tick again."""
    async with opened() as runtime:
        say(await runtime.schedules.resume(name), f"Schedule {name} is resumed.")


@schedules.command()
@click.argument("name")
async def trigger(name: str) -> None:
    """Enqueue a schedule's job now."""
    async with opened() as runtime:
        report(await runtime.schedules.trigger(name))


def date_or_time(text: str) -> date:
    return date.fromisoformat(text) if len(text) <= len("2030-01-31") else time(text)


@schedules.command()
@click.argument("name")
@click.argument("start", type=date_or_time)
@click.argument("end", type=date_or_time)
@click.option("--ignore-unique", is_flag=True, help="Run a unique call's ticks one by one.")
async def backfill(name: str, start: date, end: date, ignore_unique: bool) -> None:
    """Enqueue a job for each past tick from START to END, which are dates or times."""
    async with opened() as runtime:
        handles = await runtime.schedules.backfill(name, start, end, ignore_unique=ignore_unique)
    ids = [handle.id for handle in handles if not handle.reason]
    say({"ids": ids}, f"Enqueued {counted(len(ids), 'job')}.")


@schedules.command()
@click.argument("name")
async def delete(name: str) -> None:
    """Delete a schedule. One from code returns when its worker next starts."""
    async with opened() as runtime:
        await runtime.schedules.delete(name)
    say({"deleted": name}, f"Deleted schedule {name}.")
