"""A worker's Django connections: nothing leaks or starves. `make django-load` is the long run."""

import json
import os
import subprocess
import sys

import pytest

from tests.django.sites import PROJECT, Site, entry_for
from tests.support.cluster import Cluster, find_binaries

JOBS = int(os.environ.get("QUEUE_RUNTIME_TEST_DJANGO_JOBS", 200))
CONCURRENCY = 20
KEPT = {"CONN_MAX_AGE": 600}
POOL = {"OPTIONS": {"pool": {"min_size": 4, "max_size": 4}}}


def run(entry, restart=None):
    command = [sys.executable, "cases/many_jobs.py", str(JOBS), str(CONCURRENCY)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command += ["restart"] if restart else []
    with subprocess.Popen(command, env=Site(entry).env, cwd=PROJECT, **pipes) as worker:
        try:
            if restart:
                assert worker.stdout.readline() == "restart now\n"
                restart()
            report = json.loads(worker.communicate("\n")[0])
        finally:
            worker.kill()
    print(report)
    assert report["completed"] == report["shipped"] == JOBS
    assert report["left_open"] == report["kept_from_pool"] == 0
    assert report["threads"] <= CONCURRENCY + 10
    return report


@pytest.mark.long
def test_by_default_each_job_closes_its_connection(site):
    report = run(site.entry)
    assert (report["opened"], report["failed_attempts"]) == (JOBS, 0)


def test_with_conn_max_age_jobs_pass_their_connections_on(site):
    report = run(site.entry | KEPT)
    assert report["opened"] <= CONCURRENCY + 2
    assert report["failed_attempts"] == 0


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
@pytest.mark.long
def test_a_pool_of_four_serves_twenty_jobs_at_once(site):
    report = run(site.entry | POOL)
    assert (report["opened"], report["failed_attempts"]) == (4, 0)


@pytest.mark.parametrize("settings", [KEPT, POOL], ids=["kept", "pool"])
@pytest.mark.long
def test_connections_are_renewed_after_a_restart(missing, settings):
    if not find_binaries():
        missing("Postgres's own programs were not found")

    def restart():
        cluster.stop()
        cluster.start()

    with Cluster(fsync="off") as cluster:
        report = run(entry_for(cluster.url) | settings, restart)
    assert report["failed_attempts"] > 0, "the restart came too late to matter"
