"""What a driver provides. This protocol is provisional: see docs/drivers.md."""

from queue_runtime.driver.dialect import Batch, Dialect, Placeholder, Query, Statement
from queue_runtime.driver.protocol import (
    Access,
    Adopted,
    AsyncTransaction,
    Database,
    Driver,
    Queries,
    Rows,
    SyncTransaction,
    drive,
    drive_async,
)
from queue_runtime.driver.urls import load_driver, redact, url_text

__all__ = [
    "Access",
    "Adopted",
    "AsyncTransaction",
    "Batch",
    "Database",
    "Dialect",
    "Driver",
    "Placeholder",
    "Queries",
    "Query",
    "Rows",
    "Statement",
    "SyncTransaction",
    "drive",
    "drive_async",
    "load_driver",
    "redact",
    "url_text",
]
