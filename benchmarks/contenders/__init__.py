"""The queues under test, behind one interface. Each module defines a class named `Entry`."""

from importlib import import_module

CONCURRENCY = 100
OURS = "ours"
CEILING = "bare"
PEERS = {
    "postgres": ("pgqueuer", "oban", "chancy", "procrastinate", "gylo", "pgtask"),
    "sqlite": ("huey",),
}
GUESTS = ("dbos", "celery")
"""Peers for one feature only: workflows, and child processes."""
LABELS = {
    OURS: "queue-runtime",
    "pgqueuer": "PgQueuer",
    "oban": "Oban",
    "chancy": "Chancy",
    "procrastinate": "Procrastinate",
    "gylo": "gylo",
    "pgtask": "pgtask",
    "huey": "Huey",
    "dbos": "DBOS",
    "celery": "Celery",
    CEILING: "Bare loop",
}


def load(name, database):
    module = f"{name}_{database}" if name == CEILING else name
    return import_module(f"{__name__}.{module}").Entry


class Contender:
    """One queue on one database. A job's only argument is its number in the tally."""

    drain_jobs = 20_000
    """Slower queues get fewer, so that every drain takes a few seconds."""

    flows = 300

    candidates = ({},)
    """The settings that the scenario `settings` compares. All other scenarios use the first.

    With `analyze` false, Postgres gathers no statistics between the enqueue and the drain:
    some queues get worse plans from a table in which every job is waiting.
    """

    count_waiting: str
    """SQL that counts the jobs enqueued and not yet claimed."""

    count_completed: str
    """SQL that counts the jobs whose success is stored."""

    def __init__(self, url, settings):
        self.url = url
        self.settings = settings

    def connected(self):
        """An async context manager, inside which the other methods are called."""
        raise NotImplementedError

    async def install(self):
        """Create the tables, unless connecting does."""

    async def enqueue(self, number):
        raise NotImplementedError

    async def enqueue_among_others(self, number):
        """For a queue whose best way to serve concurrent callers is not its best for one."""
        await self.enqueue(number)

    async def enqueue_many(self, numbers):
        raise NotImplementedError

    def sync_enqueuer(self):
        """A function that enqueues a number, for code that cannot await."""
        raise NotImplementedError

    def working(self):
        """An async context manager that runs a worker."""
        raise NotImplementedError

    async def completed(self, database, enqueued):
        return await database.value(self.count_completed)
