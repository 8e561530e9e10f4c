"""Celery's prefork pool on Redis, at its defaults: nothing is written to disk, and no result."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from celery import Celery
from celery.signals import worker_init

from benchmarks.contenders import Contender
from benchmarks.tally import tally

app = Celery("bench")


@app.task(name="noop", ignore_result=True)
def noop(number):
    tally.mark(number)


@worker_init.connect
def attach(**_):
    tally.attach(os.environ["TALLY"])


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield
        finally:
            process.terminate()


class Entry(Contender):
    drain_jobs = 5_000
    candidates = ({"concurrency": 2},)

    @asynccontextmanager
    async def connected(self):
        """The first process of a trial to come here starts Redis."""
        socket = Path(tally.path).with_name("redis.sock")
        app.conf.broker_url = f"redis+socket://{socket}"
        if socket.exists():
            yield
            return
        with running("redis-server", "--port", "0", "--unixsocket", socket, "--save", ""):
            while not socket.exists():
                await asyncio.sleep(0.01)
            yield

    async def enqueue_many(self, numbers):
        for number in numbers:
            noop.delay(number)

    @asynccontextmanager
    async def working(self):
        command = [sys.executable, "-m", "celery", "-A", __name__, "-b", app.conf.broker_url]
        command += ["worker", f"--concurrency={self.settings['concurrency']}", "--without-mingle"]
        with running(*command, env=os.environ | {"TALLY": tally.path}, stderr=subprocess.DEVNULL):
            yield

    async def completed(self, database, enqueued):
        """It acknowledges a job before it runs it, and here stores nothing afterwards."""
        return enqueued
