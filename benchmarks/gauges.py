"""What a process measures about itself."""

import asyncio
import logging
import math
import re
import resource
import sqlite3
import sys
import time
from pathlib import Path


def percentile(values, share):
    """By nearest rank, so always a value that was seen."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def peak_megabytes():
    if sys.platform == "linux":  # There, getrusage would include the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class ErrorLog(logging.Handler):
    """Formats each warning, as a real log would, and counts the errors among them."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.errors = 0
        self.first = None

    def emit(self, record):
        text = self.format(record)
        if record.levelno >= logging.ERROR or record.exc_info:
            self.errors += 1
            self.first = self.first or text


class LoopLag:
    """How late a timer of 2 ms fires: what another request on this event loop would wait."""

    def __init__(self):
        self.samples = []

    async def watch(self):
        while True:
            due = time.monotonic() + 0.002
            await asyncio.sleep(0.002)
            self.samples.append(max(0, time.monotonic() - due))


class SQLiteStatements:
    """Counts statements on the SQLite connections that are opened after `watch`."""

    def __init__(self):
        self.count = 0

    def watch(self):
        connect = sqlite3.connect

        def traced(*args, **kwargs):
            connection = connect(*args, **kwargs)
            connection.set_trace_callback(self.add)
            return connection

        sqlite3.connect = traced

    def add(self, statement):
        self.count += 1
