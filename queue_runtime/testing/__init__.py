"""Tools for testing an application's tasks."""

from queue_runtime.testing.harness import Harness, harness

__all__ = ["Harness", "harness"]
