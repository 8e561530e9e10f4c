"""`copy`."""

import click

from queue_runtime import Runtime
from queue_runtime.cli.commands import Command, given_url
from queue_runtime.cli.output import note, say
from queue_runtime.cli.terminal import counted
from queue_runtime.driver import redact


@click.command(cls=Command)
@click.argument("source", metavar="FROM_URL")
@click.argument("target", metavar="TO_URL")
async def copy(source: str, target: str) -> None:
    """Copy a whole queue into a database that has no jobs.

    Stop its workers and producers first. The source is only read. If the copy is interrupted,
    nothing can open the target until this is run again.
    """
    if given_url():
        raise click.UsageError("copy takes its two databases as arguments, and no --url")
    if not (source and target):  # an unset shell variable must not select some other database
        raise click.UsageError(f"{'TO_URL' if source else 'FROM_URL'} is empty")
    rows = await Runtime(source).database.copy_to(target, progress=note)
    say(rows, f"Copied and verified {counted(rows['jobs'], 'job')}. Now use {redact(target)}")
