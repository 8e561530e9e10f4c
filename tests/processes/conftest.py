import psutil
import pytest


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    family = psutil.Process().children(recursive=True)
    assert not [p for p in family if p.is_running() and "warden.py" in " ".join(p.cmdline())]
