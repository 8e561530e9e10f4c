import psycopg
import pytest
import sqlalchemy


@pytest.fixture
def url(db):
    """An example's own tables are in the default schema, so on Postgres it gets a database."""
    if db.name == "sqlite":
        yield db.url
        return
    with psycopg.connect(db.dsn, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {db.schema}")
        yield sqlalchemy.make_url(db.dsn).set(database=db.schema).render_as_string(False)
        connection.execute(f"DROP DATABASE {db.schema} WITH (FORCE)")
