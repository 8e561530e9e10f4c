"""One run: its servers, its pytest process, and what that reported."""

import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.support import databases
from tests.support.cluster import Cluster
from tests.surroundings import installs
from tests.surroundings.pgbouncer import find_pgbouncer, pgbouncer

HERE = Path(__file__).parent


class Report(NamedTuple):
    seen: dict[str, str]
    tests: Counter
    seconds: float
    problems: list[str]


def prepare(wanted):
    """The interpreter, the folder of Postgres's programs, and the environment variables."""
    env = {
        "PYTHONPATH": str(HERE / "site"),
        "QUEUE_RUNTIME_TEST_LOOP": wanted.loop,
        "QUEUE_RUNTIME_TEST_STRICT": "1",
    }
    if wanted.sqlite:
        env["LD_PRELOAD"] = str(installs.sqlite_library(wanted.sqlite))
    if wanted.pooler:
        find_pgbouncer()
    binaries = wanted.postgres and installs.postgres_binaries(wanted.postgres)
    if binaries:
        env["QUEUE_RUNTIME_TEST_POSTGRES_BIN"] = str(binaries)
    return installs.environment(wanted.python, wanted.lowest), binaries, env


def run(wanted, pytest_args):
    python, binaries, env = prepare(wanted)
    started = time.monotonic()
    with ExitStack() as stack:
        results = Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.xml")
        if wanted.citus:
            env[databases.POSTGRES_URL] = os.environ[databases.CITUS_URL]
        else:
            cluster = Cluster(fsync="off", max_connections=400)
            cluster.binaries = binaries or cluster.binaries
            env[databases.POSTGRES_URL] = stack.enter_context(cluster).url
        command = [python, "-m", "pytest", "-q", "-n", "3", f"--junitxml={results}"]
        command += ["-o", "junit_family=xunit1", HERE / "witness.py"]
        if wanted.pooler:
            env[databases.POOLER_URL] = stack.enter_context(pgbouncer(cluster))
        if wanted.pooler or wanted.citus:
            command += ["-p", "tests.surroundings.only_postgres"]
        if wanted.listen_url:
            env[databases.LISTEN_URL] = cluster.url
        done = subprocess.run([*command, *pytest_args], cwd=installs.ROOT, env=os.environ | env)
        seen, tests = _read(results) if results.exists() else ({}, Counter())
    problems = [f"pytest exited with {done.returncode}"] if done.returncode else []
    return Report(seen, tests, time.monotonic() - started, [*problems, *_surprises(wanted, seen)])


def _read(results):
    cases = list(ElementTree.parse(results).iter("testcase"))
    witnessed = [case for case in cases if case.get("classname").endswith(".witness")]
    seen = {p.get("name"): p.get("value") for case in witnessed for p in case.iter("property")}
    return seen, Counter(_verdict(case) for case in cases if case not in witnessed)


def _verdict(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def _surprises(wanted, seen):
    for name in ("python", "postgres", "sqlite", "loop"):
        asked = getattr(wanted, name)
        if asked and not f"{seen.get(name)}.".startswith(f"{asked}."):
            yield f"{name} was {seen.get(name)}, not {asked}"
    waking = "listen_url" if wanted.listen_url else "polling"
    if wanted.pooler and not seen.get("pooler", "").endswith(waking):
        yield f"the pooler was {seen.get('pooler')}, not one with {waking}"
