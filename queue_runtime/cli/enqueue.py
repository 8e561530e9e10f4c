"""`enqueue`."""

import asyncio
import contextlib
import difflib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import click

from queue_runtime import Call, EnqueueOutcome, Handle, InvalidInput, Runtime, Unique
from queue_runtime.cli import parameters
from queue_runtime.cli.apps import load_runtime
from queue_runtime.cli.commands import Command, app_option, given_url, plain_runtime
from queue_runtime.cli.output import console, note, say
from queue_runtime.cli.parameters import duration, given, json_object
from queue_runtime.cli.terminal import json_of
from queue_runtime.driver import is_temporary
from queue_runtime.values import counted

_Lines = list[tuple[int, str]]


@click.command(cls=Command)
@click.argument("kind")
@click.argument("args", type=parameters.arguments, required=False)
@click.option(
    "--file", "-f", type=click.File("rb"), help="JSON Lines, one job's ARGS a line; - is stdin."
)
@app_option
@click.option("--queue", "-q", help="The queue.")
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--delay", type=duration, help="Run after this long.")
@click.option("--run-at", type=parameters.time, help="Run at this time.")
@click.option("--max-attempts", type=int, help="How often it may be tried.")
@click.option("--expires", type=duration, help="Cancel it if it is this long overdue to start.")
@click.option("--deadline", type=duration, help="Discard it this long after its first start.")
@click.option("--job-timeout", type=duration, help="How long each attempt may take.")
@click.option(
    "--after",
    type=parameters.job_id,
    multiple=True,
    metavar="ID",
    help="A job to wait for; may be repeated.",
)
@click.option(
    "--after-failure",
    type=click.Choice(["cancel", "run"]),
    help="What to do if one of those does not complete.",
)
@click.option("--group", help="Run one at a time, in order, with the rest of this group.")
@click.option("--fair-key", metavar="KEY", help="Take turns with the jobs of other keys.")
@click.option("--weight", type=float, help="That key's share of the turns; 1 by default.")
@click.option("--cost", type=float, help="The tokens that it takes from a rate limit.")
@click.option("--tag", "tags", multiple=True, help="A tag; may be repeated.")
@click.option("--metadata", type=json_object, metavar="JSON", help="A JSON object of your own.")
@click.option("--unique", is_flag=True, help="Skip it if an unfinished job has the same ARGS.")
@click.option("--unique-key", metavar="KEY", help="Skip it if an unfinished job has this key.")
@click.option("--paused", is_flag=True, default=None, help="Hold it until `jobs resume`.")
@click.option("--wait", is_flag=True, help="Wait for the job, and print its result as JSON.")
@click.option("--timeout", type=duration, help="Give up --wait after this long.")
def enqueue(
    kind: str,
    args: dict[str, Any] | None,
    file: BinaryIO | None,
    app: str | None,
    unique: bool,
    unique_key: str | None,
    wait: bool,
    timeout: float | None,
    **options: Any,
) -> None:
    """Enqueue a job with ARGS, a JSON object, or one for each line of a file."""
    if file and (args is not None or wait):
        raise click.UsageError("--file cannot go with ARGS or --wait")
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait")
    options["timeout"] = options.pop("job_timeout")
    options = given(options)
    if unique or unique_key is not None:
        options["unique"] = Unique(key=unique_key)
    runtime = _runtime_that_knows(kind, app) if app else plain_runtime(migrate=True)
    if is_temporary(given_url() or runtime.database.url):
        raise click.UsageError("a :memory: database ends with this command, and the job with it")
    call = Call(kind, args, **options)  # with a file too, so that no line is blamed for an option
    if file is None:
        asyncio.run(_enqueue_one(runtime, call, wait, timeout))
        return
    lines = _lines(file)
    with _progress() as track:
        calls = [_call(kind, options, *line) for line in track(lines)]
        try:
            handles = asyncio.run(_enqueue_all(runtime, calls))
        except InvalidInput as error:
            if error.index is None:
                raise
            raise _bad_line(lines[error.index][0], error) from None
    outcomes = Counter(handle.outcome for handle in handles)
    duplicates = outcomes[EnqueueOutcome.DUPLICATE]
    skipped = f", and skipped {counted(duplicates, 'duplicate')}" if duplicates else ""
    enqueued = counted(len(handles) - duplicates, "job")
    say(list(map(_receipt, handles)), f"Enqueued {enqueued}{skipped}.")


def _runtime_that_knows(kind: str, app: str) -> Runtime[Any]:
    runtime = load_runtime(app)
    if kind not in runtime.kinds:
        close = difflib.get_close_matches(kind, runtime.kinds, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise click.ClickException(f"{app} has no task named {kind!r}{hint}")
    return runtime


async def _enqueue_one(
    runtime: Runtime[Any], call: Call[Any], wait: bool, timeout: float | None
) -> None:
    async with runtime.open(given_url()):
        handle = await runtime.enqueue(call)
        await _warn_if_unknown(runtime, call.kind)
        if not wait:
            report(handle)
            return
        try:
            await handle.result(timeout)
        except TimeoutError:
            explanation = await runtime.jobs.explain(handle.id)
            raise click.ClickException(f"gave up waiting. {explanation}") from None
        click.echo(json_of((await handle.job()).result))


async def _enqueue_all(runtime: Runtime[Any], calls: list[Call[Any]]) -> list[Handle[Any]]:
    async with runtime.open(given_url()):
        handles = await runtime.enqueue_many(calls)
        if calls:
            await _warn_if_unknown(runtime, calls[0].kind)
        return handles


async def _warn_if_unknown(runtime: Runtime[Any], kind: str) -> None:
    workers = await runtime.workers.list()
    if workers and not any(kind in worker.kinds for worker in workers):
        note(f"Warning: no live worker has a task named {kind!r}.")


def _receipt(handle: Handle[Any]) -> dict[str, object]:
    return {"id": handle.id, "outcome": handle.outcome, "reason": handle.reason}


def report(handle: Handle[Any]) -> None:
    sentences = {
        EnqueueOutcome.INSERTED: f"Enqueued job {handle.id}.",
        EnqueueOutcome.DUPLICATE: f"Skipped a duplicate of job {handle.id} ({handle.reason}).",
        EnqueueOutcome.REPLACED: f"Replaced job {handle.id}.",
        EnqueueOutcome.REVIVED: f"Revived job {handle.id}.",
    }
    say(_receipt(handle), sentences[handle.outcome])


def _lines(file: BinaryIO) -> _Lines:
    """Those that are not blank, by number. `splitlines` would also split inside JSON strings."""
    data = file.read()
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise _bad_line(len(_split(before)), "the text is not UTF-8; save it as that") from None
    return [(number, line) for number, line in enumerate(_split(text), 1) if line.strip()]


def _split(text: str) -> list[str]:
    """Files that were joined with `cat` have a byte-order mark at the start of each part."""
    return re.split("(?:\r\n|\r|\n)\ufeff?", text)


def _call(kind: str, options: dict[str, Any], number: int, line: str) -> Call[Any]:
    if line.lstrip().startswith("[") or line.strip() == "{":
        raise _bad_line(number, "each line must be a JSON object, whole and not in an array")
    try:
        return Call(kind, parameters.arguments(line), **options)
    except ValueError as error:
        raise _bad_line(number, error) from None


def _bad_line(number: int, cause: object) -> click.ClickException:
    return click.ClickException(f"line {number}: {cause}; nothing was enqueued")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[_Lines], Iterable[tuple[int, str]]]]:
    """A bar for the lines, and then a pulse for storing them, which is one transaction."""
    if not sys.stderr.isatty():
        yield iter
        return
    from rich.progress import Progress

    def track(lines: _Lines) -> Iterator[tuple[int, str]]:
        yield from bars.track(lines, description=f"Reading {counted(len(lines), 'line')}")
        bars.add_task("Storing", total=None)

    with Progress(console=console(stderr=True), transient=True) as bars:
        yield track
