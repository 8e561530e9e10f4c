"""`worker`."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import click

from queue_runtime.cli import log_lines
from queue_runtime.cli.apps import require_extra
from queue_runtime.cli.commands import PORT, Command, given_url, wants_json
from queue_runtime.cli.parameters import duration, given, size
from queue_runtime.cli.probe import Heartbeats
from queue_runtime.cli.serving import Orders, serve
from queue_runtime.cli.stopping import Stopping
from queue_runtime.cli.supervisor import Reloader, Supervisor
from queue_runtime.cores import usable_cores
from queue_runtime.model.process_pool import MAX_SIZE


@click.command(cls=Command)
@click.argument("app", metavar="MODULE:RUNTIME")
@click.option(
    "--queue",
    "--queues",
    "-q",
    "queues",
    multiple=True,
    metavar="NAME[=N],...",
    help="Serve these queues, N jobs at once. By default, all that the tasks name.",
)
@click.option("--concurrency", "-c", default=100, show_default=True, help="Per queue and process.")
@click.option(
    "--processes",
    "-p",
    type=click.IntRange(1, 1024),
    help="Run this many worker processes, and restart any that dies.",
)
@click.option(
    "--pool-size",
    type=click.IntRange(1, MAX_SIZE),
    help="Child processes for process=True tasks, per worker.  [default: share the cores]",
)
@click.option("--pool-max-jobs", type=click.IntRange(1), help="Replace a process after this many.")
@click.option("--pool-max-memory", type=size, help="The most that one may use, such as 1GB.")
@click.option("--until-idle", is_flag=True, help="Exit when nothing is due or running.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@click.option(
    "--reload-dir",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Reload for changes in this folder.  [default: the current one]",
)
@click.option("--deps", metavar="MODULE:NAME", help="ctx.deps, or a function that gives it.")
@click.option(
    "--grace", type=duration, default="5s", show_default=True, help="How long a drain may take."
)
@click.option(
    "--lease",
    type=duration,
    default="20s",
    show_default=True,
    help="How long a silent worker keeps its jobs.",
)
@click.option("--poll-interval", type=duration, help="How often to look for work.  [default: 1s]")
@click.option("--no-leader", is_flag=True, help="Leave maintenance to other workers.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="The least that is logged.",
)
@click.option(
    "--log-format",
    type=click.Choice(["plain", "json", "none"]),
    help="none leaves logging to the application.  [default: plain; json with --json]",
)
@click.option("--log-jobs", is_flag=True, help="Log the start and the end of every attempt.")
@click.option("--health-port", type=PORT, metavar="PORT", help="Serve /livez and /readyz.")
@click.option(
    "--metrics-port", type=PORT, metavar="PORT", help="Serve /metrics; process i adds i to PORT."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address of both ports.")
def worker(
    queues: tuple[str, ...],
    concurrency: int,
    processes: int | None,
    pool_size: int | None,
    pool_max_jobs: int | None,
    pool_max_memory: int | None,
    reload: bool,
    reload_dir: tuple[Path, ...],
    grace: float,
    lease: float,
    poll_interval: float | None,
    no_leader: bool,
    log_format: str | None,
    health_port: int | None,
    **rest: Any,
) -> None:
    """Run jobs. The first SIGTERM or Ctrl-C drains, and the second stops now."""
    options = {"concurrency": concurrency, "grace": grace, "lease": lease, "leader": not no_leader}
    orders = Orders(
        url=given_url(),
        queues=_concurrencies(queues, concurrency) or None,
        options=given({**options, "poll_interval": poll_interval}),
        pool={
            "size": pool_size or min(max(usable_cores() // (processes or 1), 1), MAX_SIZE),
            "max_jobs": pool_max_jobs,
            "max_memory": pool_max_memory,
        },
        log_format=log_format or ("json" if wants_json() else "plain"),
        **rest,
    )
    if orders.metrics_port is not None:
        require_extra("prometheus", "prometheus_client")
    if watched := reload_dir or ((Path(),) if reload else ()):
        if orders.until_idle:
            raise click.UsageError(
                "--reload goes on until it is stopped, so leave out --until-idle"
            )
        require_extra("reload", "watchfiles")
    heartbeats = Heartbeats(processes or 1, patience=max(lease, 2))
    with (
        log_lines.configured(orders.log_format, orders.log_level),
        Stopping() as stopping,
        contextlib.nullcontext()
        if health_port is None
        else heartbeats.served(orders.host, health_port),
    ):
        supervise = partial(Supervisor, orders, processes or 1, heartbeats)
        if watched:
            asyncio.run(Reloader(watched, stopping, supervise).run())
        elif processes:
            asyncio.run(supervise(stopping).run())
        else:
            serve(orders, stopping, lambda health: heartbeats.record(0, health))


def _concurrencies(options: tuple[str, ...], default: int) -> dict[str, int]:
    queues = {}
    for item in (item for option in options for item in option.split(",")):
        name, equals, number = item.strip().partition("=")
        if not name or (equals and not number.isdecimal()):
            raise click.BadParameter(f"{item!r} is not NAME or NAME=N", param_hint="--queue")
        queues[name] = int(number) if equals else default
    return queues
