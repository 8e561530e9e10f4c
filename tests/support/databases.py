"""An empty database for one test, and a way to reach it behind the runtime's back."""

import os
import sqlite3
import uuid
from contextlib import closing, contextmanager, nullcontext
from urllib.parse import urlsplit

import psycopg

from queue_runtime import Runtime

POSTGRES_URL = "QUEUE_RUNTIME_TEST_POSTGRES_URL"
POOLER_URL = "QUEUE_RUNTIME_TEST_POOLER_URL"
"""If this is set, runtimes reach Postgres through it. The application's connections never do."""
LISTEN_URL = "QUEUE_RUNTIME_TEST_LISTEN_URL"
CITUS_URL = "QUEUE_RUNTIME_TEST_CITUS_URL"
"""A coordinator with two nodes, on which `citus.enable_schema_based_sharding` is on."""


def on_citus():
    return os.environ.get(CITUS_URL, "") == os.environ.get(POSTGRES_URL)


class _Database:
    url: str
    """What a user would give to `Runtime`."""

    def runtime(self, **options):
        return Runtime(self.url, **options)

    def sql(self, statement, *args):
        """Run and commit a statement on a connection of its own. Placeholders are `?`."""
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement.replace("?", self.placeholder), args or ())
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
        return rows


class SQLite(_Database):
    name = "sqlite"
    placeholder = "?"

    def __init__(self, folder):
        self.path = folder / "jobs.db"
        self.url = f"sqlite:///{self.path}"

    def connect(self):
        """An application's own synchronous connection."""
        return sqlite3.connect(self.path, timeout=30, check_same_thread=False)

    def drop(self):
        for file in self.path.parent.glob(f"{self.path.name}*"):
            file.unlink()

    def whole(self):
        return nullcontext(self.url)


class Postgres(_Database):
    """A schema of its own on the shared server. `dsn` is the server's URL for other libraries."""

    name = "postgres"
    placeholder = "%s"

    def __init__(self):
        self.dsn = os.environ[POSTGRES_URL]
        self.schema = f"test_{uuid.uuid4().hex[:12]}"
        self.url = self.url_through(os.environ.get(POOLER_URL, self.dsn))

    def runtime(self, **options):
        if listen_url := os.environ.get(LISTEN_URL):
            options.setdefault("listen_url", self.url_through(listen_url))
        return super().runtime(**options)

    def url_through(self, server_url):
        joiner = "&" if "?" in server_url else "?"
        return f"{server_url}{joiner}schema={self.schema}&application_name={self.schema}"

    def connect(self):
        """An application's own synchronous connection, with this schema as its default."""
        return psycopg.connect(self.dsn, options=f"-c search_path={self.schema}")

    def end_backends(self):
        """Ends the runtimes' connections, and blocks until they have gone."""
        ours = "FROM pg_stat_activity WHERE application_name = ?"
        assert self.sql(f"SELECT pg_terminate_backend(pid, 30000) {ours}", self.schema)

    @contextmanager
    def whole(self):
        """The URL of a new database. If Django's tests leave theirs behind, that goes too."""
        with psycopg.connect(self.dsn, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {self.schema}")
            try:
                yield urlsplit(self.dsn)._replace(path=f"/{self.schema}").geturl()
            finally:
                for name in (self.schema, f"test_{self.schema}"):
                    server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    def drop(self):
        self.sql(f"DROP SCHEMA IF EXISTS {self.schema} CASCADE")
