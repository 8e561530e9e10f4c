"""A database that belongs to one run, and so may be broken."""

import shutil
import sqlite3
from contextlib import AsyncExitStack, closing

import psycopg

from queue_runtime import Runtime
from tests.chaos.disk import Disk
from tests.support.cluster import Cluster

_WAL = {"max_wal_size": "16MB", "min_wal_size": "4MB"}
"""In segments of 1 MB, so that a short run goes through many checkpoints."""


class _Site:
    """With `megabytes`, its files are on a disk of that size, if one can be mounted."""

    def __init__(self, folder, megabytes=None):
        self._folder = folder
        self._megabytes = megabytes
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack:
            self._create()
            await Runtime(self.url).database.migrate()
            self.sql("CREATE TABLE effects (job bigint)")
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _disk_at(self, folder):
        if not self._megabytes:
            return None
        disk = self._stack.enter_context(closing(Disk(folder, self._megabytes)))
        return disk if disk.is_mounted else None


class SQLiteSite(_Site):
    name = "sqlite"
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

    name = "postgres"

    def _create(self):
        self.clusters, self._disks = [], {}
        for _ in range(2):
            # A killed server loses nothing that it has written, synced or not.
            cluster = Cluster(fsync="off", max_connections=200, **_WAL)
            self._stack.callback(shutil.rmtree, cluster.folder)
            self._disks[cluster] = self._disk_at(cluster.folder)
            self._stack.callback(self.crash, cluster)
            self.clusters.append(cluster)
        self.primary, self._spare = self.clusters
        self.primary.create()
        self.primary.run("pg_resetwal", "--wal-segsize=1", self.primary.data)
        self.primary.start()
        self.version = f"Postgres {self.sql('SHOW server_version')[0][0].split()[0]}"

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
        self._spare.run("pg_ctl", "-D", self._spare.data, "-w", "promote")
        self.primary, self._spare = self._spare, self.primary


SITES = {"sqlite": SQLiteSite, "postgres": PostgresSite}
