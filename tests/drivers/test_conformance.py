import pytest

from queue_runtime.testing import DriverConformance


@pytest.fixture
def url(db):
    return db.url


class TestShippedDrivers(DriverConformance):
    async def test_listeners_hear_what_commits_and_nothing_else(self, db):
        url = db.url_through(db.dsn) if db.name == "postgres" else db.url  # past any pooler
        await super().test_listeners_hear_what_commits_and_nothing_else(url)
