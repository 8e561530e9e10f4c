"""The hardware and versions that a set of figures belongs to."""

import os
import platform
import re
import sqlite3
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks import ROOT
from benchmarks.catalog import ALL_PEERS
from benchmarks.contenders import GUESTS
from tests.support.cluster import find_binaries


def output_of(*command):
    with suppress(OSError):
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return ""


def processor():
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe():
    versions = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
    if binaries := find_binaries():
        versions["Postgres"] = output_of(binaries / "postgres", "--version").split()[2]
    for package in (*ALL_PEERS, *GUESTS, "asyncpg", "psycopg", "uvloop"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    memory = psutil.virtual_memory().total / 2**30
    hardware = f"{processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"
    return {"hardware": hardware, "versions": versions}


def fsync_ms():
    """What a durable write costs where the databases are. It bounds every one-commit-a-job rate."""
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(100):
            start = time.monotonic()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.monotonic() - start)
    return round(statistics.median(times) * 1000, 3)


def commit():
    head = output_of("git", "rev-parse", "--short", "HEAD") or "unknown"
    changed = output_of("git", "status", "--porcelain", "queue_runtime", "drivers", "migrations")
    return f"{head} with changes" if changed else head
