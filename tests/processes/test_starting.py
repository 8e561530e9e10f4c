"""How a child finds the application, and what is refused when it cannot."""

import textwrap

import pytest

from queue_runtime import Call, ConfigurationError, InvalidInput, Middleware, ProcessPool
from tests.processes import handlers
from tests.support.processes import output_of
from tests.support.waiting import eventually, reaches, soon

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)

ONE = ProcessPool(size=1)

SCRIPT = """
    runtime = Runtime()

    @runtime.task(process=True)
    def square(n: int) -> int:
        return n * n

    async def main():
        handle = await square.enqueue(7)
        try:
            await runtime.work(until_idle=True, process_pool=ProcessPool(1))
        except ConfigurationError as error:
            say(error)
        else:
            say(await handle.result())
"""

FACTORY = """
    import logging, os
    from queue_runtime import Context, Runtime

    logging.basicConfig()

    def make():
        runtime = Runtime()

        @runtime.task(process=True, context=True)
        def greet(ctx: Context) -> bool:
            logging.warning("hello from a child")
            return ctx.deps == os.getpid()

        return runtime

    async def deps():
        yield os.getpid()
"""


async def test_a_script_can_hold_the_tasks(processes):
    guarded = f"{SCRIPT}\n    if __name__ == '__main__':\n        asyncio.run(main())"
    assert await output_of(await processes.script(guarded)) == "49\n"


async def test_a_script_with_no_guard_is_refused_and_does_not_run_again(runtime, processes):
    said = await output_of(await processes.script(f"{SCRIPT}\n    asyncio.run(main())"))
    assert '`if __name__ == "__main__":`' in said
    assert await runtime.jobs.count() == 1


async def test_the_command_line_has_each_child_call_the_factory_and_make_its_deps(
    runtime, processes, tmp_path
):
    (tmp_path / "made.py").write_text(textwrap.dedent(FACTORY))
    handle = await runtime.enqueue(Call("greet"))
    command = "worker made:make --deps made:deps --until-idle --pool-size 1 --pool-max-memory 1GB"
    main = "import sys; sys.stderr = sys.stdout; from queue_runtime.cli import main; main()"
    worker = await processes.python("-c", main, *command.split(), PYTHONPATH=str(tmp_path))
    log = await output_of(worker)
    assert await soon(handle.result()) is True
    assert log.count(f"hello from a child [job={handle.id} ") == 1


async def test_a_task_that_a_child_cannot_import_is_refused_before_any_job_is_claimed(runtime):
    @runtime.task(process=True)
    def nested(): ...

    handle = await nested.enqueue()
    with pytest.raises(ConfigurationError, match=r"'nested' cannot be imported.*top of a module"):
        await runtime.work(process_pool=ONE)
    await reaches(handle, "available", attempt=0)
    assert await runtime.workers.list() == []


async def test_middleware_that_a_child_would_lack_is_refused(db):
    class Local(Middleware):
        async def around(self, ctx, call_next): ...

    runtime = db.runtime(middleware=[Local()])
    runtime.task(handlers.pid, process=True)
    with pytest.raises(ConfigurationError, match=r"middleware cannot be copied.*runtime=\)"):
        await runtime.work(process_pool=ONE)


async def test_a_replacement_that_cannot_start_is_a_fault_until_it_can(
    runtime, tmp_path, monkeypatch
):
    source = "import os\nassert 'BROKEN' not in os.environ, 'half deployed'\ndef nothing(): ..."
    (tmp_path / "deployed.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    nothing = runtime.task(__import__("deployed").nothing, process=True)
    async with runtime.worker(process_pool=ProcessPool(1, max_jobs=1)) as worker:
        monkeypatch.setenv("BROKEN", "1")
        _, second = await runtime.enqueue_many([nothing.call(), nothing.call()])
        (fault,) = await eventually(lambda: worker.health().faults)
        assert "half deployed" in fault and (await second.job()).attempt == 0
        monkeypatch.delenv("BROKEN")
        await reaches(second, "completed", attempt=1)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"max_jobs": 0}, {"max_memory": 512}, {"size": "2"}, {"deps": {}}]
)
def test_bad_options_are_refused_by_name(db, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        ProcessPool(**options)
