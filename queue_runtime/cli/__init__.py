"""The `queue-runtime` command. It uses the public API alone."""

import click

from queue_runtime.cli.commands import Group
from queue_runtime.cli.dashboard import dashboard
from queue_runtime.cli.database import copy, migrate, reopen
from queue_runtime.cli.doctor import doctor
from queue_runtime.cli.enqueue import enqueue
from queue_runtime.cli.flows import flows
from queue_runtime.cli.jobs import jobs
from queue_runtime.cli.limits import limits
from queue_runtime.cli.queues import queues
from queue_runtime.cli.replay import replay
from queue_runtime.cli.schedules import schedules
from queue_runtime.cli.stats import stats, tasks
from queue_runtime.cli.worker import worker
from queue_runtime.cli.workers import workers

__all__ = ["main"]


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="queue-runtime", prog_name="queue-runtime")
def main() -> None:
    """Run workers, and inspect and mend a job queue on SQLite or Postgres."""


for _command in (
    copy,
    dashboard,
    doctor,
    enqueue,
    flows,
    jobs,
    limits,
    migrate,
    queues,
    reopen,
    replay,
    schedules,
    stats,
    tasks,
    worker,
    workers,
):
    main.add_command(_command)
