"""`migrate`."""

import click

from queue_runtime.cli.commands import Command, plain_runtime, wants_json
from queue_runtime.cli.output import say
from queue_runtime.cli.terminal import json_of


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
async def migrate(status: bool, check: bool, dry_run: bool, sql: bool, after: int | None) -> None:
    """Create or upgrade the tables."""
    if after is not None and not sql:
        raise click.UsageError("--from needs --sql")
    if sql and (status or check):
        raise click.UsageError("--sql does not connect, so it cannot go with --status or --check")
    database = plain_runtime().database
    if sql:
        statements = database.migration_sql(after or 0)
        script = "\n\n".join(f"{statement};" for statement in statements)
        click.echo(json_of(statements) if wants_json() else script)
    elif status or check or dry_run:
        found = await database.status()
        pending = f"{'Would apply' if dry_run else 'Pending'}: {', '.join(found.pending)}."
        version = f"The schema is at version {found.version} of {found.latest}."
        say(found, f"{version} {pending if found.pending else 'It is up to date.'}")
        if check and found.pending:
            raise click.ClickException("migrations are pending; run `queue-runtime migrate`")
    else:
        before = await database.migrate()
        now = max(before.version, before.latest)
        applied = f"Applied {', '.join(before.pending)}." if before.pending else "Nothing to apply."
        say(
            {"version": now, "latest": before.latest, "applied": before.pending},
            f"{applied} The schema is at version {now}.",
        )
