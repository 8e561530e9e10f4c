import asyncio
import io
import logging

import pytest

from queue_runtime import Constant, Context, InvalidInput, JobNotFound, ProcessPool, Runtime
from queue_runtime.testing import harness
from tests.processes import handlers
from tests.support.processes import output_of
from tests.support.waiting import eventually, soon

log = logging.getLogger("shop")
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
async def t(db):
    async with harness(db.runtime(job_logs=logging.INFO), db.url) as t:
        yield t


async def test_each_job_keeps_its_own_lines_over_its_attempts(t, caplog):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def talk(ctx: Context, name: str) -> None:
        log.debug("too fine")
        log.info("%s is here \0", name)
        await ctx.step("in a thread", log.warning, "so is a thread")
        if ctx.job.attempt == 1:
            raise KeyError

    first, _ = await t.runtime.enqueue_many([talk.call("Zoë"), talk.call("other")])
    await t.drain(raise_errors=False)
    lines = await t.runtime.jobs.logs(first.id)
    assert [(line.attempt, line.level, line.logger, line.message) for line in lines] == [
        (1, "INFO", "shop", "Zoë is here \\x00"),
        (1, "WARNING", "shop", "so is a thread"),
        (2, "INFO", "shop", "Zoë is here \\x00"),
    ]
    assert {record.levelname for record in caplog.records if record.name == "shop"} == {"WARNING"}
    assert logging.root.level == logging.WARNING


async def test_lines_show_while_a_job_runs_are_bounded_and_go_with_it(db, t):
    go = asyncio.Event()

    @t.runtime.task(keep=60)
    async def chatter() -> None:
        log.info("x" * 100_000)
        await go.wait()
        for n in range(1500):
            log.info("line %d", n)

    @t.runtime.task(keep=0)
    async def brief() -> None:
        log.info("soon gone")

    job, _ = await chatter.enqueue(), await brief.enqueue()
    async with t.runtime.worker(poll_interval=0.01):
        (long,) = await eventually(lambda: t.runtime.jobs.logs(job.id))
        assert len(long.message) < 4100
        go.set()
        await soon(job.result())
        lines = await t.runtime.jobs.logs(job.id)
        assert [line.message for line in lines] == [f"line {n}" for n in range(500, 1500)]
        await t.advance(61)
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_logs"))
    with pytest.raises(JobNotFound):
        await t.runtime.jobs.logs(job.id)


async def test_lines_that_older_code_left_behind_are_swept(db, t):
    db.sql("INSERT INTO queue_runtime_logs VALUES (99, 1, 1, 1, 0, 'INFO', 'shop', 'orphan')")
    async with t.runtime.worker(poll_interval=0.001):
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_logs"))


@on_sqlite
async def test_a_child_process_and_a_batch_keep_their_lines_too(t):
    chatty = t.runtime.task(handlers.chatty, process=True)

    @t.runtime.batch()
    def together(items: list[int]) -> None:
        log.info("%d at once", len(items))

    jobs = await t.runtime.enqueue_many([chatty.call(7), together.call(1), together.call(2)])
    await t.drain(process_pool=ProcessPool(1))
    (child,), (one,), (two,) = [await t.runtime.jobs.logs(job.id) for job in jobs]
    assert child.message.startswith("page 7 is odd\nTraceback")
    assert one.message == two.message == "2 at once"


@on_sqlite
async def test_a_program_with_no_logging_set_up_still_prints_just_its_warnings(processes):
    program = await processes.script("""
        import logging
        sys.stderr = sys.stdout
        runtime = Runtime(job_logs="info")

        @runtime.task
        def talk():
            logging.getLogger("shop").info("quiet")
            logging.getLogger("shop").warning("loud")

        job = talk.enqueue_sync()
        runtime.work_sync(until_idle=True)
        say(len(runtime.jobs.logs_sync(job.id)))
    """)
    assert await output_of(program) == "loud\n2\n"


@on_sqlite
async def test_a_logger_that_does_not_propagate_is_kept_once_and_prints_as_before(processes):
    program = await processes.script("""
        import logging
        sys.stderr = sys.stdout
        logging.basicConfig(format="root: %(message)s")
        logging.getLogger("shop").propagate = False
        runtime = Runtime(job_logs="info")

        @runtime.task
        def talk():
            logging.getLogger("shop.orders").info("quiet")
            logging.getLogger("shop.orders").warning("loud")

        job = talk.enqueue_sync()
        runtime.work_sync(until_idle=True)
        say(*(line.message for line in runtime.jobs.logs_sync(job.id)))
        say(logging.getLogger("shop").handlers)
    """)
    assert await output_of(program) == "loud\nquiet loud\n[]\n"


async def test_nothing_is_kept_unless_asked_for(runtime):
    job = await runtime.task(lambda: log.warning("unkept"), name="talk").enqueue()
    await runtime.work(until_idle=True)
    assert await runtime.jobs.logs(job.id) == []
    for level in (True, "loud", -1):
        with pytest.raises(InvalidInput, match="job_logs"):
            Runtime(job_logs=level)


async def test_lines_are_kept_after_a_job_has_set_logging_up_anew(processes):
    program = await processes.script("""
        import logging
        sys.path.insert(0, os.getcwd())
        sys.stderr = sys.stdout
        from tests.processes import handlers

        async def main():
            runtime = Runtime(job_logs="info")
            logging.getLogger("shop")
            async def here(how: str) -> None:
                handlers.configure(how)
            there = runtime.task(handlers.configure, process=True)
            speak_there = runtime.task(handlers.speak, name="speak_there", process=True)
            pairs = (runtime.task(here), runtime.task(handlers.speak)), (there, speak_there)
            async with runtime.worker(concurrency=1, process_pool=ProcessPool(1)):
                for configure, speak in pairs:
                    for how in ("sparing", "disabling", "verbose", "forced", "apart"):
                        _, job = await runtime.enqueue_many([configure.call(how), speak.call(how)])
                        await job.result()
                        lines = [line.message for line in await runtime.jobs.logs(job.id)]
                        assert lines == [f"quiet {how}", f"loud {how}"], (how, lines)
                    say("--")
            say(logging.root.level, logging.getLogger("shop").handlers)

        if __name__ == "__main__":
            asyncio.run(main())
    """)
    printed = [line for line in (await output_of(program)).splitlines() if "worker" not in line]
    assert printed[:5] == ["loud sparing", "quiet verbose", "loud verbose", "loud apart", "--"]
    assert printed[-1] == "30 []"


@on_sqlite
async def test_a_running_job_goes_on_keeping_its_lines_when_logging_is_set_up_anew(processes):
    program = await processes.script("""
        import logging.config
        runtime = Runtime(job_logs="info")

        @runtime.task(context=True, timeout=20, max_attempts=1)
        async def talk(ctx: Context) -> None:
            log = logging.getLogger("shop")
            logging.config.dictConfig({"version": 1, "root": {"level": "ERROR"}})
            while not await runtime.jobs.logs(ctx.job.id):
                log.info("still here")
                await asyncio.sleep(0.02)

        job = talk.enqueue_sync()
        runtime.work_sync(until_idle=True)
        say(job.job_sync().state, logging.getLogger("shop").disabled)
    """)
    assert await output_of(program) == "completed True\n"


@pytest.fixture
def filtered():
    """Adds a handler with a filter, and gives what it prints."""
    added = []

    def filtered(filter, logger=logging.root, level=logging.NOTSET):
        handler = logging.StreamHandler(io.StringIO())
        handler.setLevel(level)
        handler.addFilter(filter)
        logger.addHandler(handler)
        added.append((logger, handler))
        return handler.stream

    yield filtered
    for logger, handler in added:
        logger.removeHandler(handler)


async def kept(t, *lines, before=lambda: None):
    @t.runtime.task
    async def talk() -> None:
        before()
        for level, message, *args in lines:
            log.log(level, message, *args)

    handle = await talk.enqueue()
    await t.drain()
    return [line.message for line in await t.runtime.jobs.logs(handle.id)]


def redact(record):
    record.msg, record.args = record.getMessage().replace("hunter2", "***"), ()
    return "card" not in record.msg


@pytest.mark.parametrize("where", ["root", "logger", "only for errors", "added by the job"])
async def test_what_a_handlers_filter_hides_is_not_kept(t, filtered, where):
    def add():
        level = logging.ERROR if where == "only for errors" else logging.NOTSET
        filtered(redact, log if where == "logger" else logging.root, level)

    said = [("password %s", "hunter2"), ("card %s", 4242), ("plain",)]
    lines = [(level, *line) for level in (logging.INFO, logging.ERROR) for line in said]
    if where != "added by the job":
        add()
    before = add if where == "added by the job" else lambda: None
    assert await kept(t, *lines, before=before) == ["password ***", "plain"] * 2


@on_sqlite
async def test_a_filter_that_only_chooses_a_handler_hides_nothing(t, filtered):
    filtered(lambda record: record.levelno < logging.WARNING)
    filtered(logging.Filter("audit"))
    assert await kept(t, (logging.INFO, "a"), (logging.ERROR, "b")) == ["a", "b"]


@on_sqlite
async def test_a_filter_is_asked_about_a_record_once(t, filtered):
    seen = set()

    def once(record):
        is_new = record.msg not in seen
        seen.add(record.msg)
        record.msg = f"> {record.msg}"
        return is_new

    printed = filtered(once)
    assert await kept(t, *[(logging.ERROR, text) for text in "aab"]) == ["> a", "> b"]
    assert printed.getvalue() == "> a\n> b\n"


@on_sqlite
async def test_a_filter_may_give_another_record_where_python_allows_it(t, filtered):
    printed = filtered(lambda record: logging.makeLogRecord(vars(record) | {"msg": "***"}))
    assert await kept(t, (logging.ERROR, "hunter2")) == printed.getvalue().split()


@on_sqlite
async def test_a_handler_may_be_its_own_filter(t, monkeypatch):
    class Redacting(logging.StreamHandler):
        def filter(self, record):
            return redact(record)

    monkeypatch.setattr(log, "handlers", [Redacting(io.StringIO())])
    assert await kept(t, (logging.INFO, "card 4242"), (logging.INFO, "hunter2")) == ["***"]
