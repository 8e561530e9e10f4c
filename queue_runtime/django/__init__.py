"""The Django app. Add this module to `INSTALLED_APPS`, and import `runtime` from here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from queue_runtime import Runtime
    from queue_runtime.django.tasks_framework.backend import TaskBackend

    runtime: Runtime[Any]

__all__ = ["TaskBackend", "runtime"]


def __getattr__(name: str) -> Any:
    """The runtime needs the settings, and the backend a tasks framework, so each waits for use."""
    if name == "runtime":
        return import_module(f"{__name__}.project").the_runtime()
    if name == "TaskBackend":
        return import_module(f"{__name__}.tasks_framework.backend").TaskBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
