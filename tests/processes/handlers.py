"""Functions that a child process can import. Each test makes tasks of those that it needs."""

import asyncio
import contextlib
import contextvars
import ctypes
import logging
import logging.config
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from queue_runtime import (
    Call,
    Cancel,
    Context,
    Continue,
    Depends,
    Middleware,
    Request,
    Snooze,
    Tasks,
    Unique,
    current_job,
)

tasks = Tasks()
tenant = contextvars.ContextVar("tenant", default=None)
kept = []


@dataclass
class Page:
    number: int
    text: str


class Unreadable(Exception):
    def __init__(self, path, *, page):
        super().__init__(f"{path} at page {page}")


class SetsTenant(Middleware):
    async def around(self, ctx, call_next):
        tenant.set(ctx.job.metadata.get("tenant"))
        return await call_next()


class KeepsTenantsApart(Middleware):
    scope = ("tenant",)

    async def around(self, ctx, call_next):
        tenant.set(ctx.job.headers["tenant"])
        return await call_next()

    def on_enqueue(self, call):
        return call.using(headers={"tenant": tenant.get(), **call.headers})

    @contextlib.contextmanager
    def in_step(self, job, name):
        kept.append(name)
        yield


async def enqueues_in_a_step(ctx: Context) -> tuple[str, str]:
    async def send() -> str:
        return (await double.using(unique=Unique(), delay=3600).enqueue(1)).outcome

    return await ctx.step("send", send), kept.pop() if kept else "no hook was entered"


@tasks.task
async def double(n: int) -> int:
    return 2 * n


def pid() -> int:
    return os.getpid()


def upper(page: Page) -> Page:
    return Page(page.number, page.text.upper())


def whoami() -> tuple[int, str | None]:
    return current_job().id, tenant.get()


def dependency(ctx: Context) -> str:
    return ctx.deps["name"]


def make_deps():
    yield {"name": f"made in {os.getpid()}"}


def lengths(words: list[str]) -> list[int | Exception]:
    return [len(word) if word else ValueError("empty") for word in words]


def end(ctx: Context, how: str) -> None:
    ctx.update_metadata(reached=how)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    match how:
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
        case "killed":
            os.kill(os.getpid(), 9)
        case "watchdog killed":
            os.kill(os.getppid(), 9)
            time.sleep(60)
        case "grow":
            kept.append(b"x" * 2**28)
            time.sleep(60)
        case "raise":
            raise Unreadable("a.pdf", page=2)
        case "sys.exit":
            sys.exit(2)
        case "snooze":
            raise Snooze(3600)
        case "cancel":
            raise Cancel("not wanted")


def leak(megabytes: int) -> int:
    kept.append(b"x" * (megabytes * 2**20))
    return os.getpid()


def hang(pids: Path) -> None:
    """It starts a daemon, and then holds the interpreter's lock for minutes."""
    daemon = subprocess.run(
        "sleep 100 >/dev/null 2>&1 & echo $!", shell=True, stdout=-1, start_new_session=True
    )
    pids.with_suffix(".new").write_text(f"{os.getpid()} {os.getppid()} {int(daemon.stdout)}")
    pids.with_suffix(".new").rename(pids)
    re.match("(a*)*b", "a" * 32)


def wait_for(path: Path) -> None:
    while not path.exists():
        time.sleep(0.01)


async def slow_step(ctx: Context, until: Path) -> None:
    async def block_the_loop():
        wait_for(until)

    with contextlib.suppress(ValueError):
        await ctx.step("quick", int, "no number")
    await ctx.step("slow", block_the_loop)


async def busy(ctx: Context, until: Path) -> None:
    ctx.progress(1, 2)
    wait_for(until)


def chatty(n: int) -> None:
    logger = logging.getLogger("parser")
    logger.debug("too fine")
    try:
        raise KeyError(n)
    except KeyError:
        logger.warning("page %d is odd", n, exc_info=True, extra={"lock": asyncio.Lock(), "n": n})


async def workflow(ctx: Context, log: Path) -> list[int]:
    def note() -> int:
        with log.open("a") as file:
            file.write("ran\n")
        return 1

    first = await ctx.step("note", note)
    await ctx.progress(1, 3)
    assert (await double.handle(ctx.job.id).job()).progress == (1, 3)
    if ctx.job.attempt == 1:
        os._exit(1)
    (child,) = await ctx.gather("children", [double.call(2)])
    await ctx.sleep("rest", 3600)
    signalled = await ctx.wait("go", int)
    return [first, child.value, signalled, (await double.enqueue(4)).id]


def surroundings() -> list[str | int | float | None]:
    os.umask(umask := os.umask(0))
    variables = [os.environ.get(name) for name in ("TENANT", "PATH", "SET_ON_IMPORT")]
    return [os.getpid(), os.getcwd(), umask, signal.getitimer(signal.ITIMER_REAL)[0], *variables]


async def meddle(folder: str) -> None:
    os.chdir(folder)
    os.umask(0o777)
    os.environ["TENANT"] = "acme"
    del os.environ["PATH"]
    signal.alarm(600)
    __import__("sets_a_variable")


def thread_name():
    yield threading.current_thread().name


def alarmed(ctx: Context, provider: str = Depends(thread_name)) -> list[str]:
    def ring(*_):
        raise TimeoutError("rang")

    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(60)
    except TimeoutError as error:
        rang = str(error)
    step = ctx.step_sync("where", lambda: threading.current_thread().name)
    return [rang, provider, step, ctx.step_sync("async", asyncio.sleep, 0, "on the loop")]


def own_loop() -> str:
    return asyncio.run(asyncio.sleep(0, threading.current_thread().name))


def fork(shared: int, each: int) -> list[int | None]:
    """Three forks share some megabytes, and each has some more of its own."""

    def hold():
        kept.append(b"y" * (each * 2**20))
        time.sleep(60)

    kept[:] = [b"x" * (shared * 2**20)]
    forks = [multiprocessing.get_context("fork").Process(target=hold) for _ in range(3)]
    for one in forks:
        one.start()
    time.sleep(60 if each else 1)
    kept.clear()
    for one in forks:
        one.terminate()
        one.join()
    return [one.exitcode for one in forks]


def prefix(record):
    record.msg = f"[{tenant.get()}] {record.msg}"
    return True


logging.getLogger("filtered").addFilter(prefix)


def filtered() -> None:
    tenant.set("acme")
    logging.getLogger("filtered").warning("the secret")


def configure(how: str) -> None:
    console = {"console": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}}
    root = {"level": "WARNING", "handlers": ["console"]}
    config = {"version": 1, "handlers": console, "root": root}
    spare = config | {"disable_existing_loggers": False}
    match how:
        case "disabling":
            logging.config.dictConfig(config)
        case "sparing":
            logging.config.dictConfig(spare)
        case "verbose":
            logging.config.dictConfig(spare | {"root": root | {"level": "INFO"}})
        case "apart":
            logging.config.dictConfig(spare | {"loggers": {"shop": {"propagate": False}}})
        case "forced":
            logging.basicConfig(force=True, stream=sys.stdout, level="ERROR", format="%(message)s")


def speak(what: str) -> None:
    logging.getLogger("shop").info("quiet %s", what)
    logging.getLogger("shop").warning("loud %s", what)


def counter(ctx: Context, total: int = 0) -> None:
    request = ctx.wait_sync("add", Request[int])
    request.reply_sync([total + request.value, os.getpid()])
    raise Continue(Call("counter", {"total": total + request.value}))
