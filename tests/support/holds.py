"""Stopping a Postgres transaction halfway, at a row that it writes."""

from contextlib import closing, contextmanager


@contextmanager
def holding(postgres, event):
    """Whoever meets the trigger's `event` waits until the block ends. Gives a count of those."""
    with closing(postgres.connect()) as holder:
        ((key, _),) = holder.execute("SELECT pg_backend_pid(), pg_advisory_lock(pg_backend_pid())")
        postgres.sql(
            f"""
            CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
                AS 'BEGIN PERFORM pg_advisory_xact_lock_shared({key}); RETURN NEW; END';
            CREATE TRIGGER hold {event} EXECUTE FUNCTION hold()
            """
        )
        waiting = "SELECT 1 FROM pg_locks WHERE objid::bigint = ? AND NOT granted"
        yield lambda: len(postgres.sql(waiting, key))
