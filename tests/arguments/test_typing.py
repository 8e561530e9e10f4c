"""What a type checker makes of a user's program."""

import os
from pathlib import Path

from mypy import api

PROGRAM = """
from typing import assert_type
from queue_runtime import Call, Context, Handle, Job, Runtime, Worker

class Deps:
    name: str

bare = Runtime("sqlite:///jobs.db")
runtime: Runtime[Deps] = Runtime()

def untyped(runtime: Runtime, ctx: Context, call: Call, handle: Handle) -> None: ...

@bare.task
async def add(a: int, b: int) -> int:
    return a + b

@runtime.task(queue="mail", context=True)
def greet(ctx: Context[Deps], times: int) -> str:
    return ctx.deps.name * times

@runtime.batch(size=10)
async def lengths(words: list[str]) -> list[int | Exception]:
    return [len(word) for word in words]

async def main(ctx: Context) -> None:
    assert_type(await (await add.using(delay=1).enqueue(1, b=2)).result(), int)
    assert_type(await greet.enqueue(1), Handle[str])
    assert_type(await lengths.enqueue("a"), Handle[int])
    assert_type((await ctx.gather("g", [add.call(1, 2)]))[0].value, int)
    assert_type(await ctx.step("s", len, "a"), int)
    await add.enqueue(1, "2")  # wrong
    await add.using(queue="q").enqueue(1)  # wrong
    add.using(priority="high")  # wrong
    greet.using(delay=1).call("once")  # wrong
    await lengths.enqueue(1)  # wrong
    await runtime.work(deps="deps")  # wrong
    add(1, 2)  # wrong

def blocking(ctx: Context) -> None:
    assert_type(add.enqueue_sync(1, 2).result_sync(timeout=1), int)
    assert_type(runtime.jobs.get_sync(1), Job)
    assert_type(ctx.step_sync("s", len, "a"), int)
    assert_type(ctx.wait_sync("w", Deps), Deps)
    ctx.wait_sync("w", int | None, timeout=1)
    assert_type(ctx.run_sync("r", add.call(1, 2)), int)
    assert_type(runtime.jobs.count_sync(kinds=["add"]), int)
    with runtime.open_sync() as opened, runtime.worker_sync(deps=Deps()) as worker:
        assert_type(opened, Runtime[Deps])
        assert_type(worker, Worker)
    runtime.jobs.get_sync("1")  # wrong
    runtime.jobs.count_sync(kind=["add"])  # wrong
    runtime.work_sync(deps="deps")  # wrong
"""


def test_mypy_accepts_right_calls_and_catches_wrong_ones(tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(root))
    cache = ["--cache-dir", str(root / ".mypy_cache" / "users"), "--config-file", os.devnull]
    report, _, _ = api.run(["--strict", *cache, str(program)])
    reported = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert reported == {number for number, line in lines if line.endswith("# wrong")}, report
