"""`replay`: the check before a deploy."""

import contextlib
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import click

from queue_runtime import ReplayReport, Runtime, Shards, State
from queue_runtime.cli.apps import load_app, load_deps
from queue_runtime.cli.commands import Command, given_url, host_app, wants_json
from queue_runtime.cli.output import note, say
from queue_runtime.cli.parameters import filter_of, filter_options
from queue_runtime.cli.terminal import clean
from queue_runtime.values import counted

_UNFINISHED = [State.AVAILABLE, State.SCHEDULED, State.RETRYABLE, State.PENDING, State.RUNNING]
_BATCH = 500
_NAMED = 5
_PROGRESS_INTERVAL = 1.0


@dataclass
class Trouble:
    """The flows of one task for which the same thing would go wrong."""

    kind: str
    problem: str
    message: str
    shard: str | None
    ids: list[int] = field(default_factory=list)


class Tally:
    def __init__(self) -> None:
        self.checked = 0
        self._troubles: dict[tuple[object, ...], Trouble] = {}

    def add(self, report: ReplayReport, shard: str | None) -> None:
        self.checked += 1
        if report.problem:
            key = (report.kind, report.problem, report.message, shard)
            self._troubles.setdefault(key, Trouble(*key)).ids.append(report.id)

    @property
    def troubles(self) -> list[Trouble]:
        return sorted(self._troubles.values(), key=lambda trouble: -len(trouble.ids))

    @property
    def broken(self) -> int:
        return sum(len(trouble.ids) for trouble in self._troubles.values())


@click.command(cls=Command)
@click.argument("app", default=host_app, required=False)
@click.option("--deps", metavar="MODULE:NAME", help="ctx.deps, or a function that gives it.")
@filter_options
async def replay(app: str | None, deps: str | None, **filter: Any) -> None:
    """Replay the unfinished flows under APP's code, before it is deployed.

    No step runs and nothing is written. Fails if any flow would break.
    """
    if app is None:
        raise click.UsageError("give the application, as in: queue-runtime replay shop:runtime")
    found, tally = load_app(app, given_url()), Tally()
    runtimes = found.runtimes.items() if isinstance(found, Shards) else [(None, found)]
    async with contextlib.AsyncExitStack() as stack:
        made = await stack.enter_async_context(load_deps(deps)) if deps else None
        for shard, runtime in runtimes:
            async with runtime.open(given_url(), migrate=False):
                await _check(runtime, made, filter_of(filter), tally, shard)
    summary = {"checked": tally.checked, "broken": tally.broken, "groups": tally.troubles}
    if not wants_json():
        for trouble in tally.troubles:
            click.echo(clean(_line(trouble)))
    say(summary, f"Checked {counted(tally.checked, 'flow')}: {tally.broken:,} would break.")
    if tally.broken:
        sys.exit(1)


async def _check(
    runtime: Runtime[Any], deps: object, filter: dict[str, Any], tally: Tally, shard: str | None
) -> None:
    ids = await runtime.jobs.ids(**{"states": _UNFINISHED, **filter})
    told_at = 0.0
    for start in range(0, len(ids), _BATCH):
        if time.monotonic() - told_at >= _PROGRESS_INTERVAL:
            told_at = time.monotonic()
            note(f"{f'{shard}: ' if shard else ''}Looked at {start:,} of {len(ids):,} jobs.")
        for report in await runtime.jobs.check_replay(deps=deps, ids=ids[start : start + _BATCH]):
            tally.add(report, shard)


def _line(trouble: Trouble) -> str:
    named = ", ".join(map(str, trouble.ids[:_NAMED])) + (", ..." if trouble.ids[_NAMED:] else "")
    where = f" in {trouble.shard}" if trouble.shard else ""
    flows = counted(len(trouble.ids), "flow")
    return f"{flows} of {trouble.kind}{where} ({named}): {trouble.message}"
