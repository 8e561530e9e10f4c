"""Celery's prefork pool on Redis, at its defaults: nothing is written to disk."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from celery import Celery
from celery.signals import worker_init
from redis import Redis

from benchmarks.contenders import Contender
from benchmarks.tally import tally

app = Celery("bench")


@app.task(name="noop", ignore_result=True)
def noop(number):
    tally.mark(number)


@app.task(name="with_result")
def with_result(number):
    tally.mark(number)
    return number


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
        self.keeps_results = self.settings.get("workload") == "celery"
        if self.keeps_results:
            app.conf.result_backend = f"redis+socket://{socket}?virtual_host=1"
            self.results = Redis(unix_socket_path=str(socket), db=1)
        if socket.exists():
            yield
            return
        with running("redis-server", "--port", "0", "--unixsocket", socket, "--save", ""):
            while not socket.exists():
                await asyncio.sleep(0.01)
            yield

    async def enqueue_many(self, numbers):
        for number in numbers:
            (with_result if self.keeps_results else noop).delay(number)

    @asynccontextmanager
    async def working(self):
        command = [sys.executable, "-m", "celery", "-A", __name__, "-b", app.conf.broker_url]
        if self.keeps_results:
            command += ["--result-backend", app.conf.result_backend]
        command += ["worker", f"--concurrency={self.settings['concurrency']}", "--without-mingle"]
        with running(*command, env=os.environ | {"TALLY": tally.path}, stderr=subprocess.DEVNULL):
            yield

    async def completed(self, database, enqueued):
        """It acknowledges a job before it runs it, so only a result shows that it has ended."""
        return self.results.dbsize() if self.keeps_results else enqueued
