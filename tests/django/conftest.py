import pytest

from tests.django.sites import Site, entry_for


@pytest.fixture
def site(whole_db_url):
    """The project in project/, on an empty database."""
    return Site(entry_for(whole_db_url))


@pytest.fixture
def sqlite_site(sqlite):
    return Site(entry_for(sqlite.url))
