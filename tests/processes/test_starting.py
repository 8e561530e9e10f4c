"""How a child finds the application, and what is refused when it cannot."""

import os
import resource
import textwrap

import pytest

from queue_runtime import Call, ConfigurationError, InvalidInput, Middleware, ProcessPool
from queue_runtime.cores import usable_cores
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
    worker = await processes.python("-c", main, *command.split(), also_imports=tmp_path)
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


async def test_a_worker_with_many_files_open_starts_as_many_as_python_has_cpus(
    runtime, monkeypatch
):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")
    pid = runtime.task(handlers.pid, process=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1030)]
    try:
        async with runtime.worker():
            await reaches(await pid.enqueue(), "completed", attempt=1)
            assert [worker.processes for worker in await runtime.workers.list()] == [1]
    finally:
        for file in files:
            os.close(file)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/a", {"b/cpu.max": "100000 100000"}, 64),
        (
            "3:cpu,cpuacct:/docker/1f\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_pool_fits_a_containers_quota(db, tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("PYTHON_CPU_COUNT", "default")
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
