"""A worker for generated flows, which are ordinary asyncio, anyio and blocking code.

    python -m tests.workflows.generated FOLDER SEED DSN BOOKS_TABLE SECONDS [BROKEN_RULE]

After each decision a flow runs a step that writes down the side that it took. Some steps stop the
worker, and some kill it, up to SECONDS later, so that several share one restart. What must outlast
that is in files of the folder. Each life of the worker is a fork of this process, which spares it
the imports.
"""

import asyncio
import contextlib
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import aiosqlite
import anyio
import asyncpg

from queue_runtime import (
    Call,
    Constant,
    Context,
    Continue,
    JobFailed,
    Request,
    Runtime,
    SignalTimeout,
    Snooze,
    StepFailed,
)

NAMED = ["step", "step", "sleep", "wait", "deadline", "try", "retries", "run", "undo"]
TIMED = ["timeout", "wait_for", "move_on", "left running", "as completed", "nested"]
JOINED = ["race", "race", "anyio race", "gather", "group", "anyio group"]
PASSING = ["io", "io", "patch", "error", "snooze"]
KILL_EVERY = 60


@functools.lru_cache(500)
def program(seed, flow):
    """Whether its handler blocks, its nodes, and the signals that it waits for."""
    rng, ids, signals = random.Random(f"{seed} {flow}"), itertools.count(), []
    is_sync = rng.random() < 0.15

    def node(kinds, depth):
        kind, name = rng.choice(kinds), f"n{next(ids)}"
        if kind == "wait" or (kind == "deadline" and name[-1] not in "147"):  # so some time out
            signals.append(name)
        return kind, name, [branch(depth + 1) for _ in range(2)] if kind in JOINED else []

    def named(depth):
        return NAMED if is_sync else NAMED + TIMED + (JOINED if depth < 2 else [])

    def branch(depth):
        """It ends in a named call, so that timing outside those decides no race."""
        some = [node(named(depth) + PASSING, depth) for _ in range(rng.randint(0, 2))]
        return [*some, node(named(depth), depth)]

    only_at_top = [] if is_sync else ["beside", "book"]
    nodes = [node(named(0) + PASSING + only_at_top, 0) for _ in range(4)]
    if flow % KILL_EVERY == KILL_EVERY // 2:
        nodes.insert(rng.randrange(4), node(["kill"], 0))
    if flow % 20 == 10 and not is_sync:
        nodes.insert(rng.randrange(4), node(["stop"], 0))
    if flow % 20 == 0:
        nodes.insert(0, node(["fickle"], 0))
    if flow % 3 == 1:
        nodes.insert(rng.randint(1, 4), node(["continue"], 0))
    if flow % 5 == 3:
        nodes.insert(rng.randrange(4), ("ask", "question", []))
    return is_sync, [*nodes, node(["sleep"], 0)], signals


class Declined(Exception):
    pass


class World:
    def __init__(self, folder, dsn, books, delay):
        self.folder, self.dsn, self.books, self.delay = folder, dsn, books, delay
        self._limit = multiprocessing.RawValue("d", 0.02)  # which outlasts a kill
        self._idle_connections = []
        self._dying = {}
        self.must_stop = asyncio.Event()
        self._sides = os.open(folder / "sides", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @property
    def limit(self):
        """Of timeouts. It follows the machine's speed, so that about half of them fire."""
        return self._limit.value

    def has_happened(self, flow, name):
        return os.access(f"{self.folder}/{flow} {name}", os.F_OK)

    def is_first(self, flow, name):
        if is_first := not self.has_happened(flow, name):
            (self.folder / f"{flow} {name}").touch()
        return is_first

    def took(self, flow, kind, name, side):
        os.write(self._sides, f"{flow},{kind},{name},{side}\n".encode())
        if kind in TIMED:
            self._limit.value = min(self.limit * (0.87 if side == "in time" else 1.15), 10)

    async def took_async(self, *side):
        self.took(*side)

    async def work(self):
        await asyncio.sleep(random.uniform(0, 0.02))

    async def decline_once(self, flow, name):
        if self.is_first(flow, name):
            raise Declined(name)

    async def decline_often(self):
        if random.random() < 0.7:
            raise Declined

    async def stop_once(self, flow, name):
        if self.is_first(flow, name):
            await self._hang_until(self.delay / 2, self.must_stop.set)

    async def kill_once(self, flow, name):
        if not self.has_happened(flow, name):
            self._dying[flow] = name
            try:
                await self._hang_until(self.delay, self._kill)
            finally:
                del self._dying[flow]

    def _kill(self):
        for flow, name in self._dying.items():
            self.is_first(flow, name)
        os.kill(os.getpid(), signal.SIGKILL)

    async def _hang_until(self, delay, end):
        timer = asyncio.get_running_loop().call_later(delay, end)
        try:
            await asyncio.Event().wait()
        finally:
            if end != self._kill:  # which comes all the same
                timer.cancel()

    async def book(self, connection, flow, name):
        await connection.execute(f"INSERT INTO {self.books} VALUES ('{flow} {name}')")

    @contextlib.asynccontextmanager
    async def transaction(self):
        if self.dsn.startswith("postgres"):
            idle = self._idle_connections
            connection = (
                idle.pop() if idle else await asyncpg.connect(self.dsn, statement_cache_size=0)
            )
            try:
                async with connection.transaction():
                    yield connection
            except BaseException as error:
                if not isinstance(error, ConnectionError):
                    connection.terminate()
                raise
            finally:
                idle += [] if connection.is_closed() else [connection]
        else:
            async with aiosqlite.connect(self.dsn, timeout=30) as connection:
                yield connection
                await connection.commit()


def named_call(ctx, flow, kind, name):
    """The method to call, its arguments, and the error that makes a side of its own."""
    retrying = ctx.using(max_attempts=2, backoff=Constant(0.01))
    undoable = ctx.using(undo=lambda _: take_back.call(flow, name))
    return {
        "step": (ctx, "step", (world.work,), {}, ()),
        "kill": (ctx, "step", (world.kill_once, flow, name), {}, ()),
        "sleep": (ctx, "sleep", (0.03,), {}, ()),
        "wait": (ctx, "wait", (), {}, ()),
        "deadline": (ctx, "wait", (), {"timeout": 0.05}, SignalTimeout),
        "try": (ctx, "step", (world.decline_once, flow, name), {}, Declined),
        "retries": (retrying, "step", (world.decline_often,), {}, StepFailed),
        "undo": (undoable, "step", (world.work,), {}, Declined),
        "run": (ctx, "run", (child.call(),), {}, JobFailed),
    }[kind]


def pass_once(flow, kind, name):
    if world.is_first(flow, name):
        raise ConnectionError if kind == "error" else Snooze(0)


def next_generation(ctx, flow, name):
    world.took(flow, "continue", name, ctx.job.generation)
    names = [name for _, name, _ in program(seed, flow)[1]]
    return Continue(Call(ctx.job.kind, {"flow": flow, "first": names.index(name) + 1}))


def run_sync(ctx, flow, nodes):
    for kind, name, _ in nodes:
        side = None
        if kind == "io":
            time.sleep(random.uniform(0, 0.02))
        elif kind == "patch":
            side = str(ctx.patched_sync(name))
        elif kind in PASSING:
            pass_once(flow, kind, name)
        elif kind == "continue":
            raise next_generation(ctx, flow, name)
        elif kind == "ask":
            request = ctx.wait_sync(name, Request[int])
            request.reply_sync(request.value + 1)
        elif kind == "fickle":
            side = "later" if world.has_happened(flow, name) else "first"
        else:
            on, method, args, options, error = named_call(ctx, flow, kind, name)
            try:
                getattr(on, f"{method}_sync")(name, *args, **options)
                side = error and "passed"
            except error:
                side = "caught"
        if side:
            ctx.step_sync(f"{name} {side}", world.took, flow, kind, name, side)
        if kind == "fickle":
            world.is_first(flow, name)


async def run(ctx, flow, nodes):
    for kind, name, branches in nodes:
        if branches:
            side = await join(kind, [lambda b=b: run(ctx, flow, b) for b in branches])
        elif kind in ("left running", "as completed"):
            side = await left_running(ctx, flow, kind, name)
        elif kind == "nested":
            side = await under_two_timeouts(ctx, name)
        elif kind in TIMED:
            side = await under_timeout(kind, lambda name=name: ctx.step(name, world.work))
        else:
            side = await one(ctx, flow, kind, name)
        if side:
            await ctx.step(f"{name} {side}", world.took_async, flow, kind, name, side)
        if kind == "fickle":
            world.is_first(flow, name)


async def one(ctx, flow, kind, name):
    if kind == "io":
        return await world.work()
    if kind == "patch":
        return str(await ctx.patched(name))
    if kind in PASSING:
        return pass_once(flow, kind, name)
    if kind == "fickle":
        return "later" if world.has_happened(flow, name) else "first"
    if kind == "continue":
        raise next_generation(ctx, flow, name)
    if kind == "ask":
        request = await ctx.wait(name, Request[int])
        return await request.reply(request.value + 1)
    if kind == "book":
        async with world.transaction() as connection:
            await ctx.step(name, world.book, connection, flow, name)
            return pass_once(flow, "error", name)
    if kind == "beside":
        await asyncio.gather(ctx.sleep(name, 0.1), uncut(ctx, flow, name))
        return None
    if kind == "stop":
        try:
            await ctx.step(name, world.stop_once, flow, name)
        except asyncio.CancelledError:
            await ctx.step(f"{name} undo", world.took_async, flow, kind, name, "undone")
            raise
        return "done"
    on, method, args, options, error = named_call(ctx, flow, kind, name)
    try:
        await getattr(on, method)(name, *args, **options)
    except error:
        return "caught"
    return error and "passed"


async def uncut(ctx, flow, name):
    world.took(flow, "beside", name, "left to end")
    try:
        await asyncio.sleep(0.5 if world.is_first(flow, name) else 0)
    except asyncio.CancelledError:
        if not ctx.cancelled:
            world.took(flow, "beside", name, "cut off")
        raise


async def under_timeout(kind, call):
    try:
        if kind == "wait_for":
            await asyncio.wait_for(call(), world.limit)
        elif kind == "timeout":
            async with asyncio.timeout(world.limit):
                await call()
        else:
            with anyio.fail_after(world.limit):
                await call()
    except TimeoutError:
        return "late"
    return "in time"


async def is_in_time(kind, task):
    if kind == "left running":
        return (await asyncio.wait([task], timeout=world.limit))[0]
    with contextlib.suppress(TimeoutError):
        for first in asyncio.as_completed([task], timeout=world.limit):
            await first
        return True
    return False


async def left_running(ctx, flow, kind, name):
    task = asyncio.create_task(ctx.step(name, world.work))
    try:
        side = "in time" if await is_in_time(kind, task) else "late"
        await ctx.step(f"{name} {side}", world.took_async, flow, kind, name, side)
        await task
    finally:
        task.cancel()


async def under_two_timeouts(ctx, name):
    with anyio.move_on_after(2 * world.limit):
        await ctx.step(f"{name} first", world.work)
        return await under_timeout("timeout", lambda: ctx.step(name, world.work))
    return "late for the outer one"


async def join(kind, branches):
    if kind == "gather":
        await asyncio.gather(*(branch() for branch in branches))
    elif kind == "group":
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(branch())
    elif kind == "race":
        tasks = [asyncio.create_task(branch()) for branch in branches]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()
        return "left" if tasks[0] in done else "right"
    else:
        ended = []

        async def run_branch(branch, side):
            await branch()
            ended.append(side)
            if kind == "anyio race":
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for branch, side in zip(branches, ("left", "right"), strict=True):
                group.start_soon(run_branch, branch, side)
        return ended[0]
    return None


def break_rule(rule):
    from queue_runtime.model.workflows.history import History
    from queue_runtime.worker.attempt.attempt import Attempt
    from queue_runtime.worker.workflows.calls import Calls
    from queue_runtime.worker.workflows.journal import Journal
    from queue_runtime.worker.workflows.scheduler import Scheduler
    from queue_runtime.worker.workflows.timeouts import Timeouts
    from queue_runtime.worker.workflows.transactions import Watch

    async def at_once(scheduler, call):
        scheduler._calls.start(call)

    async def suspend_regardless(scheduler, as_written=Scheduler._suspend_if_idle):
        if all(call.is_blocked for call in scheduler._calls.open):
            scheduler._calls.stop(scheduler._waits.suspension())
        else:
            await as_written(scheduler)

    async def nothing(*args):
        return None

    owner, name, broken = {
        1: (Calls, "give_up", lambda *_: None),
        2: (Scheduler, "begin", at_once),
        3: (Journal, "go_on", lambda *_, **__: None),
        4: (Attempt, "is_being_cancelled", property(lambda self: self.phase.interrupted)),
        5: (Watch, "on", nothing),
        6: (Scheduler, "_suspend_if_idle", suspend_regardless),
        7: (History, "mismatch_of_new", lambda *_, **__: None),
    }[rule]
    assert hasattr(owner, name)
    setattr(owner, name, broken)
    if rule == 1:  # or a timeout's own record would stand in for that of its call
        Timeouts._note_fired = Timeouts._choose = broken


async def serve():
    """Until its input is closed, as it is even if the test is killed."""
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    while True:
        async with runtime.worker(
            lease=1 + world.delay / 3, poll_interval=0.25, grace=0, concurrency=200
        ):
            await world.must_stop.wait()
        world.must_stop.clear()


async def warm_up():
    """It takes no job, but loads all that a worker needs."""
    async with runtime.worker(queues=["none"], leader=False):
        pass


def serve_in_forks():
    asyncio.run(warm_up())
    gc.freeze()
    gc.set_threshold(20_000)
    while child := os.fork():
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
    asyncio.run(serve())


if __name__ == "__main__":
    folder, seed, dsn, books, delay, *rule = sys.argv[1:]
    logging.disable(logging.CRITICAL)
    world, runtime = World(Path(folder), dsn, books, float(delay)), Runtime()
    options = {"context": True, "backoff": Constant(0), "max_attempts": 100}

    @runtime.task(name="child", max_attempts=1)
    async def child() -> None:
        await world.decline_often()

    @runtime.task(name="take back")
    async def take_back(flow: int, name: str) -> None:
        world.took(flow, "undo", name, "undone")

    @runtime.task(name="async", **options)
    async def async_flow(ctx: Context, flow: int, first: int = 0) -> None:
        await run(ctx, flow, program(seed, flow)[1][first:])

    @runtime.task(name="sync", **options)
    def sync_flow(ctx: Context, flow: int, first: int = 0) -> None:
        run_sync(ctx, flow, program(seed, flow)[1][first:])

    if rule:
        break_rule(int(*rule))
    serve_in_forks()
