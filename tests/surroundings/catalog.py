"""The runs. Things that cannot mask each other's faults share one, which keeps the whole short."""

from typing import NamedTuple


class Surroundings(NamedTuple):
    """None is whatever this machine has. On a pooler or Citus, only the Postgres tests are run."""

    python: str
    postgres: str | None = None
    sqlite: str | None = None
    loop: str = "asyncio"
    pooler: bool = False
    listen_url: bool = False
    lowest: bool = False
    """Whether our own dependencies have the lowest versions that we declare."""
    citus: bool = False


RUNS = {
    # The Django that installs on later Pythons refuses databases this old.
    "oldest": Surroundings("3.11", postgres="14", sqlite="3.35.2", lowest=True),
    "newest": Surroundings("3.14", postgres="18", loop="uvloop"),
    "pgbouncer": Surroundings("3.12", postgres="16", pooler=True),
    "pgbouncer-listen": Surroundings("3.13", postgres="17", pooler=True, listen_url=True),
    "citus": Surroundings("3.11", citus=True),
}

BEHAVIOUR = [
    "tests/jobs",
    "tests/transactions",
    "tests/arguments",
    "tests/unique",
    "tests/groups",
    "tests/fair_share",
    "tests/limits",
    "tests/schedules",
    "tests/worker",
    "tests/workflows",
    "tests/streams",
    "tests/processes",
    "tests/fleet",
    "tests/drivers",
    "tests/django",
]
