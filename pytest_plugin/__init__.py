"""The pytest plugin: fixtures that put an application's runtime in the harness.

pytest imports this in every run. So it is a package of its own, and imports `queue_runtime` only
when a test asks for a fixture.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from queue_runtime import Runtime
    from queue_runtime.testing import Harness, SyncHarness


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("queue_app", "The runtime for the queue_harness fixtures, as MODULE:RUNTIME.")


@pytest.fixture
def queue_app(pytestconfig: pytest.Config) -> Runtime[Any]:
    """The runtime that the `queue_app` setting names. Override this to make one in code."""
    from queue_runtime import Runtime

    if not (reference := pytestconfig.getini("queue_app")):
        pytest.fail(
            'name your runtime with queue_app = "module:runtime" in pytest\'s configuration, or'
            " define a queue_app fixture that gives it",
            pytrace=False,
        )
    found = pkgutil.resolve_name(reference if ":" in reference else f"{reference}:runtime")
    runtime = found() if callable(found) else found
    if not isinstance(runtime, Runtime):
        pytest.fail(f"{reference} is a {type(runtime).__name__}, not a Runtime", pytrace=False)
    return runtime


@pytest.fixture
def queue_harness_options() -> dict[str, Any]:
    """Override this to give the harness a `url`, `now` or `deps`."""
    return {}


@pytest.fixture
def queue_harness(
    queue_app: Runtime[Any], queue_harness_options: dict[str, Any]
) -> Iterator[Harness]:
    """The runtime on an empty database, with a stopped clock. It suits any async test plugin."""
    from queue_runtime.sync.forms import Entered
    from queue_runtime.testing import harness

    with Entered(harness(queue_app, **queue_harness_options)) as test:
        yield test


@pytest.fixture
def queue_harness_sync(queue_harness: Harness) -> SyncHarness:
    """`queue_harness`, with methods that block."""
    from queue_runtime.testing import SyncHarness

    return SyncHarness(queue_harness)
