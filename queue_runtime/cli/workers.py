"""`workers`."""

import click

from queue_runtime import WorkerInfo
from queue_runtime.cli.commands import Group, opened
from queue_runtime.cli.output import say, shorten, show_list


@click.group(cls=Group, invoke_without_command=True)
def workers() -> None:
    """List the live workers."""


@workers.command("list")
async def list_workers() -> None:
    """List the live workers, with their busy and total slots."""
    async with opened() as runtime:
        show_list(await runtime.workers.list(), _row, "No live workers.")


def _row(worker: WorkerInfo) -> dict[str, object]:
    slots = [f"{name} {worker.running.get(name, 0)}/{n}" for name, n in worker.queues.items()]
    return {
        "id": worker.id,
        "leader": worker.is_leader,
        "late": worker.is_late,
        "queues": ", ".join(slots),
        "started": worker.started_at,
        "kinds": shorten(", ".join(worker.kinds)),
    }


@workers.command()
async def lost() -> None:
    """List the workers that went without stopping, in the last day."""
    async with opened() as runtime:
        found = await runtime.workers.lost()
    show_list(
        found,
        lambda worker: {
            "id": worker.id,
            "last seen": worker.seen_at,
            "attempts lost": worker.lost_attempts,
            "to rescue": sum(worker.running.values()),
        },
        "No lost workers.",
    )


@workers.command()
async def resign() -> None:
    """Ask the leader to make way for another worker."""
    async with opened() as runtime:
        asked = await runtime.workers.request_resign()
    say({"asked": asked}, "Asked the leader to resign." if asked else "There is no leader.")
