"""`queues`."""

from typing import Any

import click

from queue_runtime import Runtime, State
from queue_runtime.cli.commands import Group, opened
from queue_runtime.cli.output import say, show_list
from queue_runtime.cli.parameters import duration, json_object
from queue_runtime.cli.terminal import plain, span


@click.group(cls=Group, invoke_without_command=True)
def queues() -> None:
    """List, pause and configure queues."""


async def survey(runtime: Runtime[Any], *, final: bool) -> list[dict[str, Any]]:
    """Each queue, with its live workers and its jobs by state."""
    counts = await runtime.jobs.counts(final=final)
    workers = await runtime.workers.list()
    finals = (State.COMPLETED, State.CANCELLED, State.DISCARDED)
    none = {state: 0 for state in State if final or state not in finals}
    return [
        {
            **plain(queue),
            "workers": sum(queue.name in worker.queues for worker in workers),
            "counts": counts.get(queue.name, none),
        }
        for queue in await runtime.queues.list()
    ]


@queues.command("list")
async def list_queues() -> None:
    """List the queues, with their unfinished jobs."""
    async with opened() as runtime:
        found = await survey(runtime, final=False)
    show_list(
        found,
        lambda queue: {
            "queue": queue["name"],
            "state": "paused" if queue["paused"] else "active",
            "workers": queue["workers"],
            "running": queue["counts"][State.RUNNING],
            "waiting": sum(queue["counts"].values()) - queue["counts"][State.RUNNING],
            "oldest wait": span(queue["oldest_wait"]),
            "retention": "forever" if queue["retention"] is None else span(queue["retention"]),
        },
        "No queues.",
    )


@queues.command()
@click.argument("name")
async def pause(name: str) -> None:
    """Stop all workers claiming from a queue; '*' is every queue."""
    await _set_paused(name, True)


@queues.command()
@click.argument("name")
async def resume(name: str) -> None:
    """Let workers claim from a queue again; '*' is every queue."""
    await _set_paused(name, False)


async def _set_paused(name: str, paused: bool) -> None:
    async with opened() as runtime:
        known = name in [queue.name for queue in await runtime.queues.list()]
        await (runtime.queues.pause if paused else runtime.queues.resume)(name)
        verb = "paused" if paused else "resumed"
        if name == "*":
            say(await runtime.queues.list(), f"All queues are {verb}.")
        else:
            warning = "" if known else " It has no jobs and no workers: is the name right?"
            say(await runtime.queues.get(name), f"Queue {name} is {verb}.{warning}")


@queues.command()
@click.argument("name")
@click.option("--retention", type=duration, help="Delete discarded jobs after this long.")
@click.option("--keep-forever", is_flag=True, help="Never delete discarded jobs.")
@click.option("--metadata", type=json_object, metavar="JSON", help="Merge into the metadata.")
async def update(
    name: str, retention: float | None, keep_forever: bool, metadata: dict[str, Any] | None
) -> None:
    """Set a queue's retention or metadata."""
    if keep_forever and retention is not None:
        raise click.UsageError("give --retention or --keep-forever, not both")
    changes: dict[str, Any] = {} if metadata is None else {"metadata": metadata}
    if keep_forever or retention is not None:
        changes["retention"] = retention
    if not changes:
        raise click.UsageError("give something to change, such as --retention")
    async with opened() as runtime:
        say(await runtime.queues.update(name, **changes), f"Updated queue {name}.")
