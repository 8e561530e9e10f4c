import pytest

from queue_runtime.testing import DriverConformance


@pytest.fixture
def url(db):
    return db.url


class TestShippedDrivers(DriverConformance):
    @pytest.mark.listens
    async def test_listeners_hear_what_commits_and_nothing_else(self, url):
        await super().test_listeners_hear_what_commits_and_nothing_else(url)
