import inspect
from pathlib import Path

import pytest

import queue_runtime

REFERENCE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
NAMESPACES = ["jobs", "queues", "schedules", "limits", "workers", "entries", "database"]


def members(value):
    return [name for name in vars(value) if not (name.startswith("_") or name.endswith("_sync"))]


@pytest.mark.parametrize("name", queue_runtime.__all__)
def test_every_export_is_in_the_reference_and_has_a_docstring(name):
    assert f"`{name}`" in REFERENCE
    assert inspect.getdoc(getattr(queue_runtime, name))


@pytest.mark.parametrize("name", NAMESPACES)
def test_every_call_of_a_namespace_is_in_its_row(name):
    (row,) = [line for line in REFERENCE.splitlines() if line.startswith(f"| `runtime.{name}`")]
    namespace = type(getattr(queue_runtime.Runtime(), name))
    assert [call for call in members(namespace) if f"`{call}`" not in row] == []
