import psutil
import pytest


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    family = psutil.Process().children(recursive=True)
    commands = [" ".join(p.as_dict(["cmdline"])["cmdline"] or ()) for p in family]
    assert not [command for command in commands if "watchdog.py" in command]
