"""Tools for testing an application's tasks, and for testing a driver."""

from queue_runtime.testing.conformance import DriverConformance
from queue_runtime.testing.harness import Harness, SyncHarness, harness, harness_sync

__all__ = ["DriverConformance", "Harness", "SyncHarness", "harness", "harness_sync"]
