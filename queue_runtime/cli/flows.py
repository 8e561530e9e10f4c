"""`flows`: reaching a job by its unique key."""

from typing import Any

import click

from queue_runtime import Call, Handle
from queue_runtime.cli import parameters
from queue_runtime.cli.commands import Group, app_option, opened
from queue_runtime.cli.output import say, shorten, show_list
from queue_runtime.cli.parameters import given
from queue_runtime.cli.terminal import json_of

_kind = click.argument("kind")
_flow = click.argument("flow", type=parameters.arguments)
_name = click.argument("name")
_value = click.argument("value", type=parameters.signal_value, required=False)
_start = click.option(
    "--start",
    type=parameters.arguments,
    metavar="JSON",
    help="If no job is unfinished, start one with these arguments. It needs --app.",
)


@click.group(cls=Group)
def flows() -> None:
    """Find, signal and ask a job by its unique key.

    FLOW is that key as JSON: the arguments of its Unique(by=), or {"key": "..."}.
    """


@flows.command()
@_kind
@_flow
@app_option
async def find(kind: str, flow: dict[str, Any], app: str | None) -> None:
    """Explain the unfinished job with this key, or else the latest."""
    async with opened(app) as runtime:
        job = await runtime.by_key(kind, **flow).job()
        say(job, str(await runtime.jobs.explain(job.id)))


@flows.command()
@_kind
@_flow
@_name
@_value
@click.option("--key", help="A flow ignores a signal with a key that it has been sent before.")
@click.option("--keep", type=parameters.duration, help="How long it may wait for a job.")
@_start
@app_option
async def signal(
    kind: str,
    flow: dict[str, Any],
    name: str,
    value: Any,
    start: dict[str, Any] | None,
    app: str | None,
    **options: Any,
) -> None:
    """Send a signal. It is kept if the flow has no job yet."""
    options = given({**options, "start": _call(kind, start)})
    async with opened(app) as runtime:
        sent = await runtime.by_key(kind, **flow).signal(name, value, **options)
    if sent is None:
        say({"id": None}, f"The flow has no job yet, so {name!r} is kept for the first.")
    elif isinstance(sent, Handle) and not sent.reason:
        say({"id": sent.id}, f"Started job {sent.id}, and sent it {name!r}.")
    else:
        say({"id": sent.id}, f"Sent {name!r} to job {sent.id}.")


@flows.command()
@_kind
@_flow
@_name
@_value
@click.option("--timeout", type=parameters.duration, default="30s", show_default=True)
@_start
@app_option
async def ask(
    kind: str,
    flow: dict[str, Any],
    name: str,
    value: Any,
    timeout: float,
    start: dict[str, Any] | None,
    app: str | None,
) -> None:
    """Send a request, and print the reply as JSON."""
    async with opened(app) as runtime:
        asked = runtime.by_key(kind, **flow)
        reply = await asked.ask(name, value, timeout=timeout, start=_call(kind, start))
    say(reply, json_of(reply))


def _call(kind: str, args: dict[str, Any] | None) -> Call[Any] | None:
    return None if args is None else Call(kind, args)


@flows.command()
@click.option("--limit", "-n", type=int, default=100, show_default=True)
async def kept(limit: int) -> None:
    """List the signals that are kept for flows that have no job yet."""
    async with opened() as runtime:
        found = await runtime.jobs.kept_signals(limit=limit)
    show_list(
        found,
        lambda signal: {
            "kind": signal.kind,
            "flow": shorten(signal.flow),
            "name": signal.name,
            "value": shorten(json_of(signal.value)),
            "sent": signal.sent_at,
            "until": signal.kept_until,
        },
        "No signal is kept.",
    )
