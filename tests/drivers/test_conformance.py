import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
import sqlalchemy

from queue_runtime import InvalidInput
from queue_runtime.testing import DriverConformance
from queue_runtime_drivers.frameworks import adopt_framework


@pytest.fixture
def url(db):
    return db.url


class TestShippedDrivers(DriverConformance):
    @pytest.fixture(autouse=True)
    def application(self, db):
        self.connect = db.connect

    @asynccontextmanager
    async def transaction(self, url):
        with closing(self.connect()) as connection, connection:
            yield connection

    async def test_listeners_hear_what_commits_and_nothing_else(self, db):
        url = db.url_through(db.dsn) if db.name == "postgres" else db.url  # past any pooler
        await super().test_listeners_hear_what_commits_and_nothing_else(url)


def test_a_third_driver_is_told_of_a_connection_to_another_database():
    engine = sqlalchemy.create_engine("sqlite://")
    with closing(sqlite3.connect(":memory:")) as native, engine.connect() as connection:
        for tx in (native, connection):
            with pytest.raises(InvalidInput, match="to SQLite, but the runtime uses mysql"):
                adopt_framework(tx, "mysql", lambda _: False)
