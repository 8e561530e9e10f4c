"""`migrate`, `copy` and `reopen`."""

from dataclasses import replace

import click

from queue_runtime import Runtime, SchemaStatus
from queue_runtime.cli.commands import Command, given_url, plain_runtime, wants_json
from queue_runtime.cli.output import note, say
from queue_runtime.cli.terminal import clean, json_of
from queue_runtime.driver import redact
from queue_runtime.values import counted


@click.command(cls=Command)
@click.option("--status", is_flag=True, help="Show the schema's version; change nothing.")
@click.option("--check", is_flag=True, help="Like --status, but fail if anything is pending.")
@click.option("--dry-run", is_flag=True, help="Say what would be applied; change nothing.")
@click.option("--sql", is_flag=True, help="Print the SQL, without connecting.")
@click.option(
    "--from",
    "after",
    type=click.IntRange(0),
    metavar="VERSION",
    help="For --sql: the version that the database has.  [default: 0]",
)
@click.option("--online", is_flag=True, help="For --sql: the form that never stops the queue.")
@click.option(
    "--to", type=click.IntRange(1), metavar="VERSION", help="Stop here.  [default: the latest]"
)
async def migrate(
    status: bool,
    check: bool,
    dry_run: bool,
    sql: bool,
    after: int | None,
    online: bool,
    to: int | None,
) -> None:
    """Create or upgrade the tables."""
    if not sql and (online or after is not None):
        raise click.UsageError(f"{'--online' if online else '--from'} needs --sql")
    if sql and (status or check):
        raise click.UsageError("--sql does not connect, so it cannot go with --status or --check")
    database = plain_runtime().database
    if sql:
        statements = database.migration_sql(after or 0, to=to, online=online)
        script = "\n\n".join(f"{statement};" for statement in statements)
        click.echo(json_of(statements) if wants_json() else script)
    elif status or check or dry_run:
        found = _up_to(to, await database.status())
        work = [*found.pending, *(f"the index {name}" for name in found.unbuilt)]
        pending = f"{'Would apply' if dry_run else 'Pending'}: {', '.join(work)}."
        version = f"The schema is at version {found.version} of {found.latest}."
        say(found, f"{version} {pending if work else 'It is up to date.'}")
        if check and work:
            raise click.ClickException("migrations are pending; run `queue-runtime migrate`")
    else:
        before = _up_to(to, await database.migrate(to=to, progress=_show))
        now = max(before.version, to or before.latest)
        done = [*before.pending, *(f"the index {name}" for name in before.unbuilt)]
        applied = f"Applied {', '.join(done)}." if done else "Nothing to apply."
        say(
            {"version": now, "latest": before.latest, "applied": before.pending},
            f"{applied} The schema is at version {now}.",
        )


def _up_to(to: int | None, status: SchemaStatus) -> SchemaStatus:
    if to is None:
        return status
    if to > status.latest:
        raise click.UsageError(f"--to is {to}, but the latest version is {status.latest}")
    return replace(status, pending=status.pending[: max(to - status.version, 0)])


def _show(progress: str) -> None:
    click.echo(clean(progress), err=True)


@click.command(cls=Command)
@click.argument("source", metavar="FROM_URL")
@click.argument("target", metavar="TO_URL")
@click.option("--keep-source-open", is_flag=True, help="For a backup: only read the source.")
async def copy(source: str, target: str, keep_source_open: bool) -> None:
    """Copy a whole queue into a database that has no jobs.

    Stop its workers and producers first. Afterwards the source refuses them. If the copy is
    interrupted, nothing can open the target until this is run again.
    """
    if given_url():
        raise click.UsageError("copy takes its two databases as arguments, and no --url")
    if not (source and target):  # an unset shell variable must not select some other database
        raise click.UsageError(f"{'TO_URL' if source else 'FROM_URL'} is empty")
    database = Runtime(source).database
    rows = await database.copy_to(target, keep_source_open=keep_source_open, progress=note)
    advice = "" if keep_source_open else f" The source is closed. Now use {redact(target)}"
    say(rows, f"Copied and verified {counted(rows['jobs'], 'job')}.{advice}")


@click.command(cls=Command)
async def reopen() -> None:
    """Let a queue that `copy` has closed be used again.

    Stop using the copy first, or the jobs that both have will run twice.
    """
    was_closed = await plain_runtime().database.reopen()
    say({"reopened": was_closed}, "Reopened the queue." if was_closed else "It was not closed.")
