"""Filling a database with what a release stored, and describing a database's schema."""

from contextlib import closing
from pathlib import Path

STORED = Path(__file__).parent / "stored"

_SCHEMA = {
    "sqlite": "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL",
    "postgres": """
        SELECT concat_ws(' ', relname, attname, format_type(atttypid, NULL), (
            SELECT 'valid: ' || indisvalid FROM pg_index WHERE indexrelid = pg_class.oid
        )) FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid AND attnum > 0
        WHERE relnamespace = to_regnamespace(current_schema)
        UNION ALL SELECT tgname FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
        WHERE relnamespace = to_regnamespace(current_schema)
    """,
}


def load(db, name="001"):
    """Replace whatever the database has. A released migration never changes, so ours will do."""
    schema = db.runtime().database.migration_sql(to=int(name[:3]))
    script = ";\n".join([*schema, (STORED / f"{db.name}-{name}.sql").read_text("utf-8")])
    db.drop()
    with closing(db.connect()) as connection:
        if db.name == "sqlite":
            connection.executescript(f"BEGIN;\n{script}")
        else:
            connection.execute(script)
        connection.commit()


def schema_of(db):
    return {text.replace(" IF NOT EXISTS", "") for (text,) in db.sql(_SCHEMA[db.name])}
