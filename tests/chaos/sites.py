"""A database that belongs to one run, and so may be broken."""

import itertools
import shutil
import sqlite3
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass, field

import psycopg

from queue_runtime import Runtime
from tests.chaos.disk import Disk
from tests.chaos.network import Network
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.surroundings.pgbouncer import pgbouncer

_WAL = {"max_wal_size": "16MB", "min_wal_size": "4MB"}
"""In segments of 1 MB, so that a short run goes through many checkpoints."""


@dataclass(eq=False)
class Member:
    """A worker or a producer. With a `release`, it runs that code."""

    url: str
    links: dict = field(default_factory=dict)
    host: object = None
    release: object = None
    process: object = None


class _Site:
    """With `megabytes`, its files are on a disk of that size, if one can be mounted."""

    def __init__(self, folder, megabytes=None, schema_version=None):
        self._schema_version = schema_version
        self._folder = folder
        self._megabytes = megabytes
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack:
            self._create()
            await Runtime(self.url).database.migrate(to=self._schema_version)
            self.sql("CREATE TABLE effects (job bigint)")
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    async def member(self):
        """The way to the database for one more process."""
        return Member(self.url)

    def _disk_at(self, folder):
        if not self._megabytes:
            return None
        disk = self._stack.enter_context(closing(Disk(folder, self._megabytes)))
        return disk if disk.is_mounted else None


class SQLiteSite(_Site):
    name = dialect = "sqlite"
    version = f"SQLite {sqlite3.sqlite_version}"

    def _create(self):
        self.path = self._folder.resolve() / "disk" / "jobs.db"
        self.path.parent.mkdir()
        self.disk = self._disk_at(self.path.parent)
        self.url = f"sqlite:///{self.path}"

    def connect(self, timeout=30):
        return sqlite3.connect(self.path, timeout, isolation_level=None, check_same_thread=False)


class PostgresSite(_Site):
    """Two places for a server. The second is empty until there is a failover."""

    name = dialect = "postgres"

    def _create(self):
        self.clusters, self._disks = [], {}
        for _ in range(2):
            # A killed server loses nothing that it has written, synced or not.
            cluster = Cluster(self._new_host(), fsync="off", max_connections=200, **_WAL)
            self._stack.callback(shutil.rmtree, cluster.folder)
            self._disks[cluster] = self._disk_at(cluster.folder)
            self._stack.callback(self.crash, cluster)
            self.clusters.append(cluster)
        self.primary, self._spare = self.clusters
        self.primary.create()
        self.primary.run("pg_resetwal", "--wal-segsize=1", self.primary.data)
        self.primary.start()
        self.version = f"Postgres {self.sql('SHOW server_version')[0][0].split()[0]}"

    def _new_host(self):
        return None

    async def member(self):
        links = {c: await self._stack.enter_async_context(Proxy(c.port)) for c in self.clusters}
        hosts = ",".join(link.address for link in links.values())
        return Member(f"postgresql://postgres@{hosts}/postgres", links)

    @property
    def url(self):
        return self.primary.url

    @property
    def disk(self):
        return self._disks[self.primary]

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def crash(self, cluster=None):
        cluster = cluster or self.primary
        try:
            cluster.stop("immediate")
        except RuntimeError:
            if (cluster.data / "postmaster.pid").exists():
                raise

    def revive(self):
        """With no room for its WAL the server stops, and with none for recovery it stays down."""
        try:
            self.sql("CHECKPOINT")
        except psycopg.Error:
            self.crash()
            self.primary.start()

    def prepare_standby(self):
        """Returns when every commit waits for the standby. Short of that, failover loses some."""
        standby = self._spare
        shutil.rmtree(standby.data, ignore_errors=True)
        options = ["--checkpoint=fast", "--no-sync", "--no-manifest", "--write-recovery-conf"]
        # A slot keeps the WAL that the standby will need. It goes with the old primary.
        options += ["--create-slot", "--slot=standby"]
        standby.run("pg_basebackup", "-d", self.url, "-D", standby.data, *options)
        standby.start()
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        self.sql(
            """
            DO $$ BEGIN
                FOR tries IN 1..600 LOOP
                    PERFORM pg_stat_clear_snapshot(), pg_sleep(0.05);
                    IF EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync') THEN
                        PERFORM pg_sleep(0.2);  -- for every backend to read the new setting
                        CREATE TABLE caught_up (); DROP TABLE caught_up;
                        RETURN;
                    END IF;
                END LOOP;
                RAISE 'the standby never caught up';
            END $$
            """
        )

    def fail_over(self):
        self.crash()
        self.promote()

    def promote(self):
        self._spare.run("pg_ctl", "-D", self._spare.data, "-w", "promote")
        self.primary, self._spare = self._spare, self.primary


class HostsSite(PostgresSite):
    """Each server, the pooler and each process has a host. Every other process uses the pooler."""

    name = "hosts"

    def _create(self):
        self._network = self._stack.enter_context(closing(Network()))
        super()._create()
        self.version += ", across hosts"
        self.pooler_host = self._new_host()
        self._pooler = self._stack.enter_context(ExitStack())
        self._pooled = itertools.cycle([False, True])
        self.prepare_standby()
        self._start_pooler()

    def _new_host(self):
        return self._network.add_host()

    def _start_pooler(self):
        self._pooler.close()
        pooler = pgbouncer(self.primary, self.pooler_host, 6432, server_login_retry=1)
        self._pooler_url = self._pooler.enter_context(pooler)

    async def member(self):
        both = ",".join(f"{cluster.address}:{cluster.port}" for cluster in self.clusters)
        url = self._pooler_url if next(self._pooled) else f"postgresql://postgres@{both}/postgres"
        return Member(url, host=self._new_host())

    def promote(self):
        super().promote()
        self._start_pooler()


SITES = {"sqlite": SQLiteSite, "postgres": PostgresSite}
WITH_HOSTS = {**SITES, "hosts": HostsSite}
