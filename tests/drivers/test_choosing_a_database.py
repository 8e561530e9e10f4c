"""A URL or a schema that is empty, relative or temporary never leads to a queue by accident."""

import asyncio
import os
import stat
from contextlib import closing

import pytest

from queue_runtime import Call, ConfigurationError, Runtime
from tests.support.command_line import command_line
from tests.support.processes import output_of


@pytest.mark.parametrize(
    "url", ["sqlite://", "sqlite:///", "sqlite+aiosqlite:///", "sqlite:///?timeout=1"]
)
async def test_a_sqlite_url_with_no_path_is_refused(url):
    with pytest.raises(ConfigurationError, match="names no file"):
        await Runtime(url).enqueue(Call("k"))


async def test_an_empty_url_or_schema_does_not_select_the_shared_queue(db, runtime, monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_URL", db.url)
    for empty in (Runtime(""), Runtime(schema=""), Runtime(db.url, schema="")):
        with pytest.raises(ConfigurationError, match="is empty"):
            await empty.enqueue(Call("k"))
    with pytest.raises(ConfigurationError, match="is empty"):
        await Runtime().open("").__aenter__()
    with pytest.raises(ConfigurationError, match="schema"):
        await Runtime(f"{db.url}{'&' if '?' in db.url else '?'}schema=").enqueue(Call("k"))
    assert await runtime.jobs.count() == 0


@pytest.mark.parametrize("given_in", ["argument", "environment"])
async def test_a_relative_path_does_not_follow_a_chdir(tmp_path, monkeypatch, given_in):
    for name in ("home?", "away"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "home?")
    monkeypatch.setenv("QUEUE_RUNTIME_URL", url := "sqlite:///jobs.db?timeout=5")
    runtime = Runtime(url if given_in == "argument" else None)
    monkeypatch.chdir(tmp_path / "away")
    await runtime.enqueue(Call("k"))
    runtime.enqueue_sync(Call("k"))
    assert (os.listdir(), await runtime.jobs.count()) == ([], 2)
    assert (tmp_path / "home?" / "jobs.db").exists()


def test_the_command_line_does_not_enqueue_into_a_database_that_ends_with_it():
    done = command_line("sqlite:///:memory:", "enqueue", "k")
    assert done.returncode == 2
    assert "ends with this command" in done.stderr


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_child_process_enqueues_into_its_parents_temporary_database(processes, tmp_path):
    (script := tmp_path / "app.py").write_text("""if True:
        import asyncio
        from queue_runtime import Call, Runtime
        runtime = Runtime("sqlite:///:memory:")

        @runtime.task(process=True, max_attempts=1)
        def parent() -> None:
            runtime.enqueue_sync(Call("next"))

        async def main():
            async with runtime.worker():
                await (await parent.enqueue()).result()
                print(await runtime.jobs.count(kinds=["next"]))

        if __name__ == "__main__":
            asyncio.run(main())
    """)
    assert await output_of(await processes.python(str(script))) == "1\n"


async def test_only_its_owner_can_read_a_file_that_the_queue_creates(sqlite):
    def modes():
        return {f.name: stat.S_IMODE(f.stat().st_mode) for f in sqlite.path.parent.iterdir()}

    async with sqlite.runtime() as first, sqlite.runtime() as second:
        await asyncio.gather(first.enqueue(Call("k")), second.enqueue(Call("k")))
        assert modes() == dict.fromkeys(("jobs.db", "jobs.db-wal", "jobs.db-shm"), 0o600)


async def test_a_file_that_exists_keeps_its_permissions(sqlite):
    with closing(sqlite.connect()):
        sqlite.path.chmod(0o660)
    await sqlite.runtime().enqueue(Call("k"))
    assert stat.S_IMODE(sqlite.path.stat().st_mode) == 0o660


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("a", None), (None, "b")])
async def test_two_schemas_never_share_a_sqlite_file(sqlite, first, second):
    owner, other = sqlite.runtime(schema=first), sqlite.runtime(schema=second)
    async with owner:
        with closing(sqlite.connect()) as tx:
            for call in (
                other.enqueue(Call("k")),
                other.enqueue(Call("k"), tx),
                other.database.migrate(),
            ):
                with pytest.raises(ConfigurationError, match="holds one queue") as raised:
                    await call
        await owner.enqueue(Call("k"))
    assert await Runtime(sqlite.url + (f"?schema={first}" if first else "")).jobs.count() == 1
    sqlite.sql(str(raised.value).partition("rename it: ")[2])
    assert await other.jobs.count() == 1


async def test_of_several_schemas_that_make_a_sqlite_file_at_once_one_gets_it(sqlite):
    calls = (sqlite.runtime(schema=name).enqueue(Call("k")) for name in (None, "a", "b", "c"))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(result, ConfigurationError) for result in results) == 3
    assert sqlite.sql("SELECT count(*) FROM queue_runtime_jobs") == [(1,)]


async def test_a_queue_is_not_copied_into_a_database_that_ends_with_the_call(runtime):
    with pytest.raises(ConfigurationError, match="would end with this call"):
        await runtime.database.copy_to("sqlite:///:memory:")
