import pytest
from celery import Celery, _state

from queue_runtime.celery import adopt


@pytest.fixture
def needs_tables():
    return True


@pytest.fixture
def runtime(db):
    """Celery's API blocks, so these tests do too."""
    runtime = db.runtime(max_payload=100_000)
    with runtime.open_sync():
        yield runtime


@pytest.fixture
def app(runtime):
    """Tasks that a test gives it do not leak into the next test's application."""

    class Unshared(Celery):
        def task(self, *args, **options):
            for fn in args:
                fn.__name__ = options.get("name", fn.__name__)  # Celery refuses "<lambda>"
            return super().task(*args, **{**options, "shared": False})

    app = Unshared("shop")
    adopt(app, runtime)
    yield app
    app.close()
    _state._set_current_app(None)
    _state.set_default_app(None)


@pytest.fixture
def add(app):
    @app.task(name="add")
    def add(a, b):
        return a + b

    return add


@pytest.fixture
def fail(app):
    @app.task(name="fail")
    def fail(*args):
        raise KeyError("no such order")

    return fail


@pytest.fixture
def drain(runtime):
    return lambda **options: runtime.work_sync(until_idle=True, process_pool=False, **options)


@pytest.fixture
def working(runtime):
    return lambda: runtime.worker_sync(process_pool=False)


@pytest.fixture
def connect():
    """Connects a receiver to one of Celery's signals, until the test ends."""
    connected = []

    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)
