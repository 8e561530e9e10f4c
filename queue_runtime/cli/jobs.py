"""`jobs`: the commands that only look."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

from queue_runtime import Explanation, Job, JobTree, Signal, Step, StepState, Waiting
from queue_runtime.cli import job_changes
from queue_runtime.cli.commands import Group, opened, wants_json
from queue_runtime.cli.output import note, say, shorten, show_list
from queue_runtime.cli.parameters import duration, filter_of, filter_options, job_id
from queue_runtime.cli.terminal import clean, json_of, plain, text_of


@click.group(cls=Group, commands=job_changes.COMMANDS)
def jobs() -> None:
    """Find, explain and change jobs."""


@jobs.command("list")
@filter_options
@click.option(
    "--sort",
    default="-id",
    show_default=True,
    metavar="FIELD",
    help="id, priority, wait, run_time, or a time such as run_at; - reverses.",
)
@click.option("--limit", "-n", default=50, show_default=True, help="How many jobs to show.")
@click.option("--after", metavar="CURSOR", help="Go on from an earlier page.")
@click.option("--within", type=duration, help="Show what a search has found in this time.")
async def list_jobs(
    sort: str, limit: int, after: str | None, within: float | None, **filter: Any
) -> None:
    """List jobs, newest first."""
    async with opened() as runtime:
        page = await runtime.jobs.list(
            sort=sort, limit=limit, after=after, within=within, **filter_of(filter)
        )
        waits = await runtime.jobs.waits(ids=[job.id for job in page])
    show_list(
        page,
        lambda job: {
            "id": job.id,
            "kind": job.kind,
            "queue": job.queue,
            "state": job.state,
            **({"waits for": _said(waits.get(job.id, ()))} if waits else {}),
            "attempt": f"{job.attempt}/{job.max_attempts}",
            "run at": job.run_at,
            "args": shorten(job.args),
        },
        "No jobs.",
    )
    if page.looked_to:
        note(f"Looked as far as job {page.looked_to}. To go on, add --after {page.cursor}")
    elif page.cursor:
        note(f"There are more: raise --limit, or add --after {page.cursor}")


def _said(waits: Sequence[Waiting]) -> str | None:
    return shorten(", ".join(f"{w.reason} {w.name or ''}".strip() for w in waits)) or None


@jobs.command()
async def waits() -> None:
    """Count the jobs that wait for each signal, and for each other reason."""
    async with opened() as runtime:
        counts = await runtime.jobs.count_waits()
    found = [{"jobs": n, "reason": wait.reason, "name": wait.name} for wait, n in counts.items()]
    show_list(found, dict, "No job is pending.")


@jobs.command()
@filter_options
async def count(**filter: Any) -> None:
    """Count jobs."""
    async with opened() as runtime:
        click.echo(await runtime.jobs.count(**filter_of(filter)))


@jobs.command()
@filter_options
@click.option("--limit", "-n", default=50, show_default=True, help="How many groups to show.")
@click.option("--split", is_flag=True, help="Show each group's different messages.")
async def failures(limit: int, split: bool, **filter: Any) -> None:
    """Group discarded jobs by kind and error."""
    async with opened() as runtime:
        most = limit if split else 5
        groups = await runtime.jobs.failures(limit=limit, messages=most, **filter_of(filter))
    if split and not wants_json():
        parts = [(count, g.kind, text) for g in groups for text, count in g.messages.items()]
        show_list(parts, lambda p: {"jobs": p[0], "kind": p[1], "error": p[2]}, "No failures.")
        if more := sum(group.distinct for group in groups) - len(parts):
            note(f"There are {more:,} more messages: raise --limit.")
        return
    show_list(
        groups,
        lambda g: {
            "jobs": g.count,
            "kind": g.kind,
            "latest": g.latest_id,
            "messages": g.distinct,
            "error": g.error,
        },
        "No failures.",
    )


@jobs.command()
@click.argument("id", type=job_id)
async def show(id: int) -> None:
    """Show all that is known about a job."""
    async with opened() as runtime:
        job = await runtime.jobs.get(id)
        explanation = await runtime.jobs.explain(id)
        steps = await runtime.jobs.steps(id)
        signals = await runtime.jobs.signals(id)
    if wants_json():
        more = {"explanation": explanation, "steps": steps, "signals": signals}
        click.echo(json_of(plain(job) | more))
    else:
        click.echo("\n".join(map(clean, _details(job, explanation, steps, signals))))


def _details(
    job: Job, explanation: Explanation, steps: Sequence[Step], signals: Sequence[Signal]
) -> Iterator[str]:
    yield from (str(explanation), "")
    fields = {
        "id": job.id,
        "kind": job.kind,
        "queue": job.queue,
        "state": job.state,
        "attempt": f"{job.attempt} of {job.max_attempts}",
        "generation": job.generation or None,
        "priority": job.priority,
        "args": job.args,
        "result": job.result,
        "progress": _progress(job),
        "group": job.group,
        "fair key": job.fair_key,
        "weight": None if job.fair_key is None else job.weight,
        "parent": job.parent_id,
        "tags": job.tags or None,
        "metadata": job.metadata or None,
        "headers": job.headers or None,
        "created at": job.created_at,
        "tick": job.tick,
        "run at": job.run_at,
        "expires at": job.start_by,
        "deadline": job.deadline,
        "undoes": job.undo_of,
        "crashes": job.crashes or None,
        "attempted at": job.attempted_at,
        "attempted by": ", ".join(job.attempted_by) or None,
        "finalized at": job.finalized_at,
    }
    yield from (f"{name:<14}{text_of(v)}" for name, v in fields.items() if v is not None)
    if steps or signals:
        yield from ("", *map(_step_line, steps), *map(_signal_line, signals))
    for error in job.errors:
        step = f", in step {error.step}" if error.step else ""
        yield from ("", f"Attempt {error.attempt}, at {text_of(error.at)}{step}: {error.message}")
    if job.errors and (traceback := job.errors[-1].traceback):
        yield from (f"    {line}" for line in traceback.rstrip().split("\n"))


def _progress(job: Job) -> str | None:
    return job.progress and " of ".join(f"{n:g}" for n in job.progress if n is not None)


def _step_line(step: Step) -> str:
    what, at = f"{step.kind.capitalize()} {step.name}", text_of(step.finished_at)
    if step.has_undo:
        what += f" (undone by job {step.undone_by})" if step.undone_by else " (has an undo)"
    if step.state == StepState.COMPLETED:
        result = "" if step.result is None else f": {shorten(json_of(step.result), 200)}"
        return f"{what}, at {at}{result}"
    if step.state == StepState.WAITING:
        when = f"until {text_of(step.due_at)}" if step.due_at else f"since {at}"
        when += f", for {step.expects}" if step.expects else ""
    else:
        when = f"at {at}"
    error = f": {shorten(step.error, 200)}" if step.error else ""
    return f"{what}, {step.state.replace('_', ' ')} {when}{error}"


def _signal_line(signal: Signal) -> str:
    status = f"taken by {signal.taken_by}" if signal.taken_by else "unread"
    if signal.error:
        status = (
            f"set aside{f' by {signal.taken_by}' if signal.taken_by else ''} because {signal.error}"
        )
    value = shorten(json_of(signal.value), 200)
    if signal.may_start:
        status += ", and goes to a new job if this one ends"
    what = "Request" if signal.is_request else "Signal"
    return f"{what} {signal.name}, at {text_of(signal.sent_at)}: {value}, {status}"


@jobs.command()
@click.argument("id", type=job_id)
async def explain(id: int) -> None:
    """Say why a job is not running, or how it ended."""
    async with opened() as runtime:
        explanation = await runtime.jobs.explain(id)
    say(explanation, str(explanation))


@jobs.command()
@click.argument("id", type=job_id)
async def watch(id: int) -> None:
    """Print a line at each change of a job's state, progress or metadata, until it ends."""
    async with opened() as runtime:
        async for job in runtime.jobs.watch(id):
            words = [
                job.state,
                _progress(job),
                shorten(job.metadata, 200) if job.metadata else None,
            ]
            say(job, "  ".join(filter(None, words)))


@jobs.command()
@click.argument("id", type=job_id)
@click.option("--name", default="default", show_default=True, help="Which of its streams.")
@click.option("--after", metavar="CURSOR", help="Go on from this item.")
async def stream(id: int, name: str, after: str | None) -> None:
    """Print what a job has emitted, and then what it emits, until it ends."""
    is_mid_line = False
    async with opened() as runtime:
        async for item in runtime.jobs.stream(id, name=name, after=after):
            value = msgspec.to_builtins(item.value, str_keys=True)
            if wants_json():
                click.echo(json_of(dataclasses.replace(item, value=value)))
            elif isinstance(item.value, str):
                click.echo("\n".join(map(clean, value.split("\n"))), nl=False)
                is_mid_line = not value.endswith("\n") if value else is_mid_line
            else:
                again = f"[{item.step or 'the handler'} starts again]"
                click.echo("\n" * is_mid_line + clean(again if item.reset else json_of(value)))
                is_mid_line = False
    click.echo(nl=is_mid_line)


@jobs.command()
@click.argument("id", type=job_id)
async def logs(id: int) -> None:
    """Show what a job's handler has logged."""
    async with opened() as runtime:
        lines = await runtime.jobs.logs(id)
    if wants_json() or not lines:
        say(lines, "No lines. A worker keeps them only with Runtime(job_logs=).")
        return
    for line in lines:
        first, *rest = line.message.split("\n")
        heading = f"{text_of(line.at)} attempt {line.attempt} {line.level} {line.logger}: {first}"
        click.echo("\n    ".join(map(clean, [heading, *rest])))


@jobs.command()
@click.argument("id", type=job_id)
async def graph(id: int) -> None:
    """List the jobs that dependencies join to a job."""
    async with opened() as runtime:
        found = await runtime.jobs.graph(id)
    show_list(
        list(found.nodes.values()),
        lambda job: {
            "id": job.id,
            "kind": job.kind,
            "state": job.state,
            "after": shorten(", ".join(map(str, job.after))) or None,
        },
        "",
    )
    if found.truncated:
        note(f"These are the nearest {len(found.nodes):,}.")


@jobs.command()
@click.argument("id", type=job_id)
async def tree(id: int) -> None:
    """Show a job and all that is below it."""
    async with opened() as runtime:
        root = await runtime.jobs.tree(id)
    click.echo(json_of(root) if wants_json() else "\n".join(_branches(root)))


def _branches(node: JobTree, twig: str = "", indent: str = "") -> Iterator[str]:
    job = node.job
    yield clean(f"{twig}{job.id} {job.kind} {job.state} {shorten(job.args)}")
    for child in node.children:
        twig, below = ("└─ ", "   ") if child is node.children[-1] else ("├─ ", "│  ")
        yield from _branches(child, indent + twig, indent + below)
