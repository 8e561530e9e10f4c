import pytest


@pytest.fixture
def done():
    """What the steps of a test have done, in order."""
    return []
