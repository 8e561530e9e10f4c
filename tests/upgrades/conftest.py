import pytest

from tests.support import release


@pytest.fixture
def released(missing):
    try:
        return release.install()
    except release.NoHistory as error:
        missing(str(error))


@pytest.fixture
async def old(released, db):
    """A process of the released code, on the test's database."""
    async with release.ReleasedProcess(db.url) as process:
        yield process
