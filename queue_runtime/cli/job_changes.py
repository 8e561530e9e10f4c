"""`jobs`: the commands that change something."""

import asyncio
from typing import Any

import click

from queue_runtime import Job, JobNotFound, Runtime, State
from queue_runtime.cli import parameters
from queue_runtime.cli.commands import Command, app_option, opened
from queue_runtime.cli.output import note, say
from queue_runtime.cli.parameters import filter_of, filter_options, given, job_id, json_object
from queue_runtime.cli.terminal import json_of
from queue_runtime.values import counted

_EXPLAINED = 10
_FAILED = {"states": [State.DISCARDED, State.RETRYABLE]}

_ids = click.argument("ids", type=job_id, nargs=-1, metavar="[ID]...")
_args = click.option(
    "--args", type=parameters.arguments, metavar="JSON", help="Replace the arguments."
)
_value = click.argument("value", type=parameters.signal_value, required=False)
_key = click.option("--key", help="A job ignores a signal with a key that it has been sent before.")


def _refuse_empty(filter: dict[str, Any]) -> None:
    """An unset shell variable must not widen a change."""
    for name, value in filter.items():
        if value in ({}, ("",)):
            raise click.UsageError(
                f"{name} is empty; give the ids of jobs, or a filter with values"
            )


def _is_one(ids: tuple[int, ...], filter: dict[str, Any]) -> bool:
    _refuse_empty(filter)
    if not (ids or filter_of(filter)):
        raise click.UsageError("give the ids of jobs, or a filter such as --state or --kind")
    return len(ids) == 1 and not filter_of(filter)


async def _selection(runtime: Runtime[Any], ids: tuple[int, ...], filter: dict[str, Any]) -> Any:
    """A bulk change would pass over a mistyped id in silence."""
    if not ids:
        return filter_of(filter)
    found = {job.id for job in await runtime.jobs.list(ids=ids, limit=len(ids))}
    if missing := set(ids) - found:
        raise JobNotFound(min(missing))
    return {"ids": ids, **filter_of(filter)}


def _report(job: Job) -> None:
    sentence = f"Job {job.id} is {job.state}"
    if job.state == State.RUNNING and job.cancel_requested:
        sentence += ", and has been asked to stop"
    elif job.paused:
        sentence += ", and paused"
    say(job, f"{sentence}.")


def _report_many(verb: str, changed: int) -> None:
    say({"changed": changed}, f"{verb} {counted(changed, 'job')}.")


def _report_left(obstacles: dict[int, str]) -> None:
    for id, reason in list(obstacles.items())[:_EXPLAINED]:
        note(f"Job {id} was left, because {reason}.")
    if len(obstacles) > _EXPLAINED:
        note(f"So were {len(obstacles) - _EXPLAINED:,} more.")


@click.command(cls=Command)
@_ids
@click.option("--no-undo", is_flag=True, help="Leave their steps as they are.")
@filter_options
async def cancel(ids: tuple[int, ...], no_undo: bool, **filter: Any) -> None:
    """Cancel jobs and their descendants."""
    one = _is_one(ids, filter)
    async with opened() as runtime:
        if one:
            _report(await runtime.jobs.cancel(ids[0], undo=not no_undo))
        else:
            selection = await _selection(runtime, ids, filter)
            await _cancel_many(runtime, selection, undo=not no_undo)


async def _cancel_many(runtime: Runtime[Any], selection: Any, undo: bool) -> None:
    states = {State.RUNNING}.intersection(selection.get("states", State))
    running = selection | {"states": states}
    asked_before = len(await runtime.jobs.obstacles("cancel", **running))
    changed = await runtime.jobs.cancel_many(undo=undo, **selection)
    stopping = await runtime.jobs.count(**running)
    sentence = f"Cancelled {counted(max(changed + asked_before - stopping, 0), 'job')}."
    if stopping:
        sentence += f" Asked {counted(stopping, 'running job')} to stop."
    say({"changed": changed}, sentence)


@click.command(cls=Command)
@_ids
@_args
@click.option("--from-step", metavar="NAME", help="Forget this step and those after it.")
@click.option("--restart", is_flag=True, help="Forget all of the job's steps.")
@click.option("--keep-steps", is_flag=True, help="Keep them, although --args changes the job.")
@app_option
@filter_options
async def retry(
    ids: tuple[int, ...],
    args: dict[str, Any] | None,
    from_step: str | None,
    restart: bool,
    keep_steps: bool,
    app: str | None,
    **filter: Any,
) -> None:
    """Run finished or delayed jobs now.

    A filter with no --state takes only discarded and retryable jobs.
    """
    one = _is_one(ids, filter)
    for option, value in {"args": args, "from-step": from_step, "restart": restart or None}.items():
        if value is not None and not one:
            raise click.UsageError(f"--{option} needs the id of one job, and no filter")
    async with opened(app) as runtime:
        if one:
            _report(
                await runtime.jobs.retry(
                    ids[0], args, from_step=from_step, restart=restart, keep_steps=keep_steps
                )
            )
        else:
            selection = await _selection(runtime, ids, filter)
            _report_many("Retried", await runtime.jobs.retry_many(**selection))
            _report_left(
                await runtime.jobs.obstacles("retry", **({} if ids else _FAILED) | selection)
            )


@click.command(cls=Command)
@_ids
@click.option("--yes", "-y", is_flag=True, help="Do not ask before deleting several jobs.")
@filter_options
def delete(ids: tuple[int, ...], yes: bool, **filter: Any) -> None:
    """Delete jobs and their descendants, unless they are running or have steps to undo."""

    async def delete_one() -> None:
        async with opened() as runtime:
            say(await runtime.jobs.delete(ids[0]), f"Deleted job {ids[0]}.")

    async def select() -> tuple[Any, int]:
        async with opened() as runtime:
            selection = await _selection(runtime, ids, filter)
            now = await runtime.database.now()  # what arrives during the question is spared
            selection["created_before"] = min(now, selection.get("created_before", now))
            return selection, await runtime.jobs.count(**selection)

    async def delete_many(selection: Any) -> None:
        async with opened() as runtime:
            _report_many("Deleted", await runtime.jobs.delete_many(**selection))
            _report_left(await runtime.jobs.obstacles("delete", **selection))

    if _is_one(ids, filter):
        asyncio.run(delete_one())
        return
    selection, count = asyncio.run(select())
    if count and not yes and not _confirmed(f"Delete {counted(count, 'job')} and any descendants?"):
        raise click.ClickException("nothing was deleted; answer y, or pass --yes")
    asyncio.run(delete_many(selection))


def _confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        click.echo(err=True)
        return False


@click.command(cls=Command)
@click.argument("id", type=job_id)
@_args
@app_option
async def clone(id: int, args: dict[str, Any] | None, app: str | None) -> None:
    """Enqueue a fresh copy of a finished job."""
    async with opened(app) as runtime:
        job = await runtime.jobs.clone(id, args)
    say(job, f"Job {job.id} is a clone of job {id}.")


@click.command(cls=Command)
@click.argument("id", type=job_id)
async def pause(id: int) -> None:
    """Keep a job and its descendants from starting."""
    async with opened() as runtime:
        _report(await runtime.jobs.pause(id))


@click.command(cls=Command)
@click.argument("id", type=job_id)
async def resume(id: int) -> None:
    """Let a paused job start."""
    async with opened() as runtime:
        _report(await runtime.jobs.resume(id))


@click.command(cls=Command)
@click.argument("id", type=job_id)
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--run-at", type=parameters.time, help="When the job is due.")
@click.option("--max-attempts", type=int, help="How often it may be tried.")
@click.option("--tag", "tags", multiple=True, help="Replace the tags with these.")
@click.option("--metadata", type=json_object, metavar="JSON", help="Merge into the metadata.")
async def update(id: int, **changes: Any) -> None:
    """Change a job's priority, time, attempts, tags or metadata."""
    if not given(changes):
        raise click.UsageError("give something to change, such as --priority")
    async with opened() as runtime:
        say(await runtime.jobs.update(id, **given(changes)), f"Updated job {id}.")


@click.command(cls=Command)
@click.argument("id", type=job_id)
@click.argument("name")
@_value
@_key
async def signal(id: int, name: str, value: Any, key: str | None) -> None:
    """Send a job a signal. VALUE is JSON, or else plain text."""
    async with opened() as runtime:
        job = await runtime.jobs.signal(id, name, value, key=key)
    say(job, f"Sent {name!r} to job {id}.")


@click.command(cls=Command)
@click.argument("id", type=job_id)
@click.argument("wait")
@_value
async def answer(id: int, wait: str, value: Any) -> None:
    """Answer one wait of a job, or fail if it is over. VALUE is JSON, or else plain text."""
    async with opened() as runtime:
        job = await runtime.jobs.answer(id, wait, value)
    say(job, f"Answered {wait!r} of job {id}.")


@click.command(cls=Command)
@click.argument("id", type=job_id)
@click.argument("name")
@_value
@click.option("--timeout", type=parameters.duration, default="30s", show_default=True)
async def ask(id: int, name: str, value: Any, timeout: float) -> None:
    """Send a job a request, and print its reply as JSON."""
    async with opened() as runtime:
        reply = await runtime.jobs.ask(id, name, value, timeout=timeout)
    say(reply, json_of(reply))


@click.command("signal-many", cls=Command)
@click.argument("name")
@_value
@_key
@filter_options
async def signal_many(name: str, value: Any, key: str | None, **filter: Any) -> None:
    """Send a signal to each unfinished job that matches a filter."""
    _refuse_empty(filter)
    if not filter_of(filter):
        raise click.UsageError("give a filter, such as --kind or --tag")
    async with opened() as runtime:
        sent = await runtime.jobs.signal_many(name, value, key=key, **filter_of(filter))
    _report_many("Signalled", sent)


COMMANDS = (answer, ask, cancel, clone, delete, pause, resume, retry, signal, signal_many, update)
