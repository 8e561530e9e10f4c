import pytest

from tests.support import release


@pytest.fixture
async def old(released, db):
    """A process of the released code, on the test's database."""
    async with release.ReleasedProcess(db.url) as process:
        yield process
