"""Putting the queue, and its handlers, on a test's own connection."""

import contextlib
import threading
from collections.abc import Iterator

from queue_runtime.client import background
from queue_runtime.django.database.connections import NOT_THE_TESTS
from queue_runtime.django.database.shared_connection import SharedConnection
from queue_runtime.django.project import set_up
from queue_runtime.errors import ConfigurationError

_one_at_a_time = threading.RLock()  # a live server's requests each have a thread


@contextlib.contextmanager
def sharing() -> Iterator[str]:
    """Enter and leave it on the test's thread. It gives the database's URL."""
    runtime = set_up()
    connections = runtime._connections
    if not connections.is_test_database:
        raise ConfigurationError(f"the harness cannot open: {NOT_THE_TESTS}")
    with _one_at_a_time:
        if connections.shared:
            raise ConfigurationError("a harness is open already; a test needs only one")
        with contextlib.closing(SharedConnection(connections.alias)) as shared:
            connections.share(shared)
            runtime._orm.shared = shared
            try:
                yield connections.configured_url()
            finally:
                background.run(background.give_back(connections))
                connections.share(None)
                runtime._orm.shared = None
