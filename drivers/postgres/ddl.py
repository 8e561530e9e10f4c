"""Changing a Postgres schema that is in use. Nothing needs a session, so it passes a pooler."""

from collections.abc import Sequence

from queue_runtime.driver.ddl import Ddl

# Autovacuum has no user. It is left out because it gives way to whoever waits for it.
_LOCKS = """
    pg_locks AS held JOIN pg_stat_activity AS backend USING (pid)
    WHERE relation = to_regclass(:table) AND datid = database AND datname = current_database()
        AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
"""
# The query's text is left out, since it can hold the application's data.
_BACKEND = """
    'backend ' || backend.pid || ' (' || concat_ws(', ',
        'user ' || backend.usename, 'application ' || nullif(backend.application_name, ''),
        backend.state, 'since ' || to_char(backend.xact_start AT TIME ZONE 'UTC', 'HH24:MI:SS UTC')
    ) || ')'
"""


class PostgresDdl(Ddl):
    indexes = """
        SELECT CAST(relname AS text), indisvalid
        FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
        WHERE indrelid = to_regclass(:table)
    """
    users = f"SELECT DISTINCT virtualtransaction, {_BACKEND} FROM {_LOCKS} AND granted"
    builders = f"""
        SELECT 'backend ' || pid || coalesce((
            SELECT ' is ' || phase || CASE WHEN current_locker_pid <> 0 THEN coalesce((
                SELECT ': the transaction of ' || {_BACKEND}
                FROM pg_stat_activity AS backend WHERE backend.pid = current_locker_pid
            ), '') ELSE coalesce(' (' || 100 * blocks_done / nullif(blocks_total, 0) || '%)', '')
            END FROM pg_stat_progress_create_index WHERE pid = held.pid
        ), ' is at work on the table')
        FROM {_LOCKS} AND mode = 'ShareUpdateExclusiveLock'
    """

    def lock(self, tables: Sequence[str]) -> list[str]:
        """All who come for a table queue behind a request for its exclusive lock, so that is brief.

        The weaker lock comes first. It holds nobody up, and so can wait out the second after
        which Postgres cancels an autovacuum.
        """
        if not tables:
            return []
        return [
            "SET LOCAL lock_timeout = 3000",
            f"LOCK TABLE {', '.join(tables)} IN SHARE UPDATE EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = 300",
            f"LOCK TABLE {tables[0]} IN ACCESS EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = 50",
        ]

    def build(self, name: str, definition: str) -> str:
        return f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {name} {definition}"

    def drop(self, index: str) -> list[str]:
        return [f"DROP INDEX CONCURRENTLY IF EXISTS {index}"]
