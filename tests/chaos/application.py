"""The application under test: its tasks, which write every execution to the ledger."""

import asyncio
import json
import logging
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

from queue_runtime import ConcurrencyLimit, Constant, Discard, Job, RateLimit, Runtime, Snooze, Task
from tests.chaos.ledger import Ledger
from tests.chaos.rules import BURST, RATE, SLOTS

IS_RELEASE = not hasattr(Task, "on_discard")
"""In a deploy, the release runs this file too, without the features that it lacks."""


class PlannedFailure(Exception):
    pass


class Application:
    """A process's one argument is its settings, as JSON."""

    def __init__(self, worker_pid=None):
        logging.basicConfig(level="WARNING", format="%(created).3f %(levelname)s %(message)s")
        self.settings = SimpleNamespace(**json.loads(sys.argv[1]))
        self.ledger = Ledger(self.settings.folder, worker_pid)
        logs = {} if IS_RELEASE else {"job_logs": "INFO"}
        self.runtime = Runtime(self.settings.url, timeout=5, **logs)
        options = {
            "context": True,
            "keep": self.settings.keep,
            "max_attempts": 100,
            "backoff": Constant(0.05),
        }
        slots = ConcurrencyLimit("slots", SLOTS, by="key")
        rate = RateLimit("rate", RATE, per=1, burst=BURST, by="key")

        async def work(ctx, name: str, seconds: float = 0, ending: str = "", key: str = ""):
            with self._recorded(ctx.job):
                if seconds:
                    await asyncio.sleep(seconds)
                _end_as_planned(ctx.job, ending)
            return _claim(ctx.job)

        def threaded(ctx, name: str, seconds: float):
            with self._recorded(ctx.job):
                time.sleep(seconds)
            return _claim(ctx.job)

        def effect(ctx, name: str, seconds: float):
            with self._recorded(ctx.job), closing(self.connect()) as tx:
                time.sleep(seconds)
                tx.execute(f"INSERT INTO effects VALUES ({ctx.job.id})")
                ctx.complete(_claim(ctx.job), tx=tx)
                tx.commit()

        async def batched(ctx, names: list[str]):
            with ExitStack() as stack:
                for job in ctx.jobs:
                    stack.enter_context(self._recorded(job))
                await asyncio.sleep(0.01)
            return [_claim(job) for job in ctx.jobs]

        task = self.runtime.task
        self.work = task(**options)(work)
        self.limited = task(name="limited", limits=[slots], queue="gated", **options)(work)
        self.rated = task(name="rated", limits=[rate], queue="gated", **options)(work)
        self.tick = task(name="tick", **options)(work)
        self.threaded = task(**options)(threaded)
        self.effect = task(**options)(effect)
        self.batched = self.runtime.batch(size=10, queue="gated", **options)(batched)
        self.runtime.schedule("tick", self.tick.call("tick"), every=1)
        if IS_RELEASE:
            return

        self.hopeless = task(name="hopeless", discard_on=PlannedFailure, **options)(work)

        @self.hopeless.on_discard(name="mourn", **options)
        async def mourn(ctx, job: Job):
            return await work(ctx, job.args["name"])

        self.fair = task(name="fair", fair_by="key", **options)(work)
        self.apart = task(name="apart", process=True, **options)(threaded)

        @task(**options)
        def flow(ctx, name: str, timeout: float | None):
            with self._recorded(ctx.job):
                logging.getLogger("flow").info("%s is running", name)
                with closing(self.connect()) as tx:
                    insert = f"INSERT INTO effects VALUES ({ctx.job.id})"
                    ctx.using(tx=tx).step_sync("effect", lambda: tx.execute(insert) and None)
                    tx.commit()
                try:
                    path = ctx.wait_sync("go", str, timeout=timeout)
                except TimeoutError:
                    path = "timed out"
                self.ledger.write("path", ctx.job.id, path)
                ctx.sleep_sync("rest", 0.05)
            return _claim(ctx.job)

        self.flow = flow

        from queue_runtime import Continue, Request, Unique

        @task(unique=Unique(by=["name"]), **options)
        async def tally(ctx, name: str, read: tuple[str, ...] = ()):
            """It ends whenever no signal is there, which races with the next."""
            with self._recorded(ctx.job), suppress(TimeoutError):
                request = await ctx.wait("add", Request[str], timeout=0)
                await request.reply(request.value)
                raise Continue(tally.call(name, (*read, request.value)))
            return _claim(ctx.job)

        self.tally = tally
        unbook = task(name="unbook", **options)(work)

        @task(**options)
        def saga(ctx, name: str, ending: str):
            """Each booking that commits must be undone, unless the saga completes."""
            with self._recorded(ctx.job):
                for n in range(3):
                    with closing(self.connect()) as tx:
                        insert = f"INSERT INTO effects VALUES ({ctx.job.id})"
                        undo = unbook.call(f"{name} undo {n}", 0.01, "fail" * (n == 1))
                        booking = ctx.using(tx=tx, undo=lambda _, undo=undo: undo)
                        booking.step_sync(
                            f"book {n}", lambda tx, sql: tx.execute(sql) and None, tx, insert
                        )
                        tx.commit()
                    ctx.sleep_sync(f"rest {n}", 0.02)
                _end_as_planned(ctx.job, ending)
            return _claim(ctx.job)

        self.saga = saga

        async def say(ctx, turn, crashes):
            """Each try's words differ, and the answer is those of the last."""
            words = [f"{turn} {_claim(ctx.job)} {n}" for n in range(5)]
            for word in words:
                await ctx.emit(word)
                await asyncio.sleep(0.005)
                _end_as_planned(ctx.job, "fail" if crashes and word is words[2] else "")
            return words

        @task(**options)
        async def talk(ctx, name: str, turns: int, said: tuple[str, ...] = ()):
            """Its arguments come to hold all that its stream should."""
            with self._recorded(ctx.job):
                if turn := turns - ctx.job.generation:
                    await ctx.emit(f"turn {turn}")
                    words = await ctx.step("say", say, ctx, turn, turn == 2)
                    await ctx.sleep("rest", 0.01)
                    raise Continue(talk.call(name, turns, (*said, f"turn {turn}", *words)))
            return _claim(ctx.job)

        @task(unique=Unique(by=["name"]), keep_items=100, **options)
        async def endless(ctx, name: str):
            await ctx.step("say", say, ctx, ctx.job.generation, False)
            await ctx.sleep("rest", 0.1)
            raise Continue(endless.call(name))

        self.talk, self.endless = talk, endless

    def connect(self):
        """A connection of the application's own."""
        if self.settings.url.startswith("sqlite"):
            connection = sqlite3.connect(self.settings.url.removeprefix("sqlite:///"), timeout=5)
            connection.execute("PRAGMA wal_autocheckpoint = 0")  # SQLite's WAL-reset bug
            return connection
        import psycopg

        return psycopg.connect(self.settings.url, target_session_attrs="read-write")

    @contextmanager
    def _recorded(self, job):
        self.ledger.write("began", job.id, _claim(job))
        ending = "returned"
        try:
            yield
        except (PlannedFailure, Snooze, Discard):
            ending = "planned"
            raise
        except BaseException as error:
            endings = {
                "CancelledError": "interrupted",
                "Suspension": "planned",
                "Continue": "planned",
            }
            ending = endings.get(type(error).__name__, "raised")
            if "an earlier attempt has just committed" in str(error):
                ending = "overtaken"
            raise
        finally:
            self.ledger.write("ended", job.id, _claim(job), ending)


def runtime_of_child(worker_pid):
    return Application(worker_pid).runtime


def _claim(job):
    """The microsecond of a claim names it. A job's result is the claim that produced it."""
    return round(job.attempted_at.timestamp() * 1e6)


def _end_as_planned(job, ending):
    if ending == "fail" and (job.attempt == 1 or job.kind == "hopeless"):
        raise PlannedFailure
    if ending == "snooze" and len(job.attempted_by) == 1:
        raise Snooze(0.1)
    if ending == "discard":
        raise Discard("as planned")


async def told_to_stop():
    """The end of standard input, which also comes if the parent dies."""
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    await reader.read()
