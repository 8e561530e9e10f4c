"""Runs trials one at a time, each in a new process on a new database."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks import ROOT, contenders, machine
from benchmarks.catalog import SETTINGS
from benchmarks.contenders import CEILING, GUESTS, OURS, PEERS
from benchmarks.environment import OBAN_NEEDS
from tests.support.cluster import HOW_TO_GET_POSTGRES, Cluster, find_binaries

SERVER_SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
}


@dataclass(frozen=True)
class Entry:
    """A case, a database and a contender: one line of the results."""

    name: str
    case: str
    database: str
    contender: str
    settings: dict
    rounds: int

    @property
    def key(self):
        return f"{self.name}/{self.database}/{self.contender}"


def plan(cases, databases, names, rounds=None):
    if "postgres" in databases and find_binaries() is None:
        print(f"Skipping Postgres, which was not found: {HOW_TO_GET_POSTGRES}")
        databases = [database for database in databases if database != "postgres"]
    if "oban" in names and sys.version_info < OBAN_NEEDS:
        print("Skipping Oban, which needs Python 3.12 or later: name one with --python")
        names = [name for name in names if name != "oban"]
    if "celery" in names and not shutil.which("redis-server"):
        print("Skipping Celery, which needs redis-server")
        names = [name for name in names if name != "celery"]
    for case in cases:
        for database in (database for database in case.databases if database in databases):
            able = (OURS, *PEERS[database], *GUESTS, CEILING)
            for name in (name for name in case.contenders if name in names and name in able):
                candidates = contenders.load(name, database).candidates
                for index, settings in enumerate(
                    candidates if case is SETTINGS else candidates[:1]
                ):
                    label = f"{case.name}:{index}" if case is SETTINGS else case.name
                    settings = settings | case.settings
                    yield Entry(label, case.name, database, name, settings, rounds or case.rounds)


def interleave(entries):
    """Round by round, every other one backwards, so that drift in the machine favours nobody."""
    for index in range(max(entry.rounds for entry in entries)):
        due = [entry for entry in entries if entry.rounds > index]
        yield from reversed(due) if index % 2 else due


@contextmanager
def new_database(entry, cluster, folder):
    if entry.database == "sqlite":
        yield {"url": f"sqlite:///{folder}/jobs.db", "server": None}
        return
    address = "-h", "127.0.0.1", "-p", str(cluster.port), "-U", "postgres"
    pid = int((cluster.data / "postmaster.pid").read_text().split()[0])
    cluster.run("createdb", *address, "trial")
    try:
        url = cluster.url.rpartition("/")[0] + "/trial"
        yield {"url": url, "server": {"pid": pid, "log": str(cluster.folder / "log")}}
    finally:
        cluster.run("dropdb", *address, "--force", "trial")


def run_trial(entry, cluster, scale, timeout):
    with tempfile.TemporaryDirectory() as folder, new_database(entry, cluster, folder) as database:
        files = {"tally": f"{folder}/tally", "output": f"{folder}/figures.json"}
        spec = vars(entry) | database | files | {"scale": scale}
        command = sys.executable, "-m", "benchmarks.trial", json.dumps(spec)
        process = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
        try:
            if status := process.wait(timeout):
                return {"error": f"the trial ended with status {status}"}
        except subprocess.TimeoutExpired:
            return {"error": f"not finished in {timeout:g} s"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The trial's group holds its workers.
            process.wait()
        return json.loads(Path(files["output"]).read_text())


def run(entries, *, scale, timeout):
    """After each trial, yield its key and the record of all its rounds so far."""
    stamp = {"commit": machine.commit(), "date": time.strftime("%Y-%m-%d")}
    records = {entry.key: {**stamp, "settings": entry.settings, "runs": []} for entry in entries}
    trials = list(interleave(entries))
    with ExitStack() as stack:
        needs_server = any(entry.database == "postgres" for entry in entries)
        cluster = stack.enter_context(Cluster(**SERVER_SETTINGS)) if needs_server else None
        for index, entry in enumerate(trials, 1):
            start = time.monotonic()
            figures = run_trial(entry, cluster, scale, timeout)
            text = figures.get("error") or " ".join(
                f"{name}={value:,.{0 if value >= 100 else 2}f}" for name, value in figures.items()
            )
            took = time.monotonic() - start
            print(f"{index:3}/{len(trials)} {took:5.1f} s  {entry.key:36} {text}", flush=True)
            records[entry.key]["runs"].append(figures)
            yield entry.key, records[entry.key]
