"""A worker under what a real site has: tenants, a limit of connections, passwords that change."""

import textwrap

import pytest

from tests.django.sites import Site, entry_for
from tests.support.cluster import Cluster, find_binaries
from tests.surroundings.installs import Missing
from tests.surroundings.pgbouncer import pgbouncer


@pytest.fixture(scope="module")
def small_cluster(missing):
    if not find_binaries():
        missing("Postgres's own programs were not found")
    with Cluster(fsync="off", max_connections=20) as cluster:
        rules = cluster.data / "pg_hba.conf"
        rules.write_text(f"host all guarded 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        sql(cluster, "SELECT pg_reload_conf()", "CREATE ROLE owner SUPERUSER")
        Site(entry_for(cluster.url)).manage("migrate", "shop")
        Site(entry_for(cluster.url)).manage("migrate", "queue_runtime")
        yield cluster


def sql(cluster, *statements):
    cluster.run("psql", cluster.url, "-vON_ERROR_STOP=1", *(f"-c{text}" for text in statements))


def test_a_tenant_that_in_thread_sets_reaches_the_async_orm(site):
    site.settings["QUEUE_RUNTIME"] = {"MIDDLEWARE": ["shop.tenancy.Tenancy"]}
    site.script("""
        from asgiref.sync import sync_to_async
        from shop.tenancy import seen

        @runtime.task(context=True, max_attempts=1)
        async def look(ctx, tenant: str) -> list:
            before = await sync_to_async(seen)()
            return [*before, *await ctx.step("seen", seen), *await sync_to_async(seen)()]

        manage("migrate", "shop", verbosity=0)
        manage("migrate", "queue_runtime", verbosity=0)
        handles = {tenant: look.enqueue_sync(tenant) for tenant in "abc"}
        runtime.work_sync(until_idle=True)
        for tenant, handle in handles.items():
            assert handle.result_sync() == [tenant] * 9, handle.result_sync()
    """)


def test_a_tenant_that_in_thread_sets_reaches_a_child_process(sqlite_site):
    sqlite_site.settings["QUEUE_RUNTIME"] = {"MIDDLEWARE": ["shop.tenancy.Tenancy"]}
    sqlite_site.script("""
        from queue_runtime import ProcessPool
        from shop.tenancy import seen_by

        look = runtime.task(seen_by, process=True, max_attempts=1)
        manage("migrate", "shop", verbosity=0)
        manage("migrate", "queue_runtime", verbosity=0)
        handle = look.enqueue_sync("a")
        runtime.work_sync(until_idle=True, process_pool=ProcessPool(1))
        assert handle.result_sync() == ["a"] * 3, handle.result_sync()
    """)


CROWD = """
    import asyncio, time

    def hold():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(0.1)")

    runtime.task(hold, name="hold", max_attempts=1)

    @runtime.task(context=True, max_attempts=1)
    async def needs_two(ctx) -> None:
        await Order.objects.acount()
        await asyncio.gather(ctx.step("a", hold), ctx.step("b", hold))

    runtime.jobs.delete_many_sync(states=["completed"])
    runtime.enqueue_many_sync([needs_two.call()] * 10 + [Call("hold")] * 50)
    in_use = []
    with runtime.worker_sync(), connection.cursor() as cursor:
        while runtime.jobs.count_sync(states=["available", "running"]):
            cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname IS NOT NULL")
            in_use.append(cursor.fetchone()[0])
            time.sleep(0.02)
    assert runtime.jobs.count_sync(states=["completed"]) == 60
    print("usual", sorted(in_use)[len(in_use) * 3 // 4])
"""


@pytest.mark.parametrize(
    ("name", "limit", "settings"),
    [("fills_the_server", -1, {}), ("has_a_limit", 12, {"CONN_MAX_AGE": 600})],
)
def test_more_jobs_than_connections_all_complete_and_leave_room(
    small_cluster, name, limit, settings
):
    sql(
        small_cluster,
        f"CREATE ROLE {name} LOGIN CONNECTION LIMIT {limit}"
        " IN ROLE pg_read_all_data, pg_write_all_data",
    )
    site = Site(entry_for(small_cluster.url) | {"USER": name, **settings})
    output = site.script("from queue_runtime import Call\n" + textwrap.dedent(CROWD))
    assert 4 < int(output.split()[-1]) < (limit if limit > 0 else 18), output


def test_the_wait_for_a_connection_is_not_counted_against_the_timeout(small_cluster):
    Site(entry_for(small_cluster.url)).script("""
        import threading, time

        begun, let_go = threading.Semaphore(0), threading.Event()

        @runtime.task(max_attempts=1)
        def hog() -> None:
            begun.release()
            connection.ensure_connection()
            let_go.wait()

        @runtime.task(max_attempts=1, timeout=4)
        def patient() -> bool:
            begun.release()
            connection.ensure_connection()
            return let_go.is_set()

        with runtime.worker_sync():
            for _ in runtime.enqueue_many_sync([hog.call()] * 30):
                begun.acquire()
            handle = patient.enqueue_sync()
            begun.acquire()
            time.sleep(4.5)
            let_go.set()
            assert handle.result_sync(60) is True
    """)


BACKEND = """
from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        params = super().get_connection_params()
        del params["region"]
        return params | {from_params}

    {get_new_connection}
"""
WORK = """
    with runtime.worker_sync(poll_interval=0.05):
        assert tasks.ship.enqueue_sync(Order.objects.create().pk).result_sync(30) == "shipped"
"""


@pytest.mark.parametrize("method", ["get_connection_params", "get_new_connection"])
def test_a_backend_supplies_its_own_credentials(small_cluster, tmp_path, monkeypatch, method):
    login = {"user": "guarded", "password": "a token"}
    sql(
        small_cluster,
        "DROP ROLE IF EXISTS guarded",
        "CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'a token'",
    )
    (tmp_path / "vault").mkdir()
    (tmp_path / "vault" / "base.py").write_text(
        BACKEND.format(from_params=login, get_new_connection="")
        if method == "get_connection_params"
        else BACKEND.format(
            from_params={},
            get_new_connection=f"def {method}(self, p): return super().{method}(p | {login})",
        )
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    entry = {"ENGINE": "vault", "USER": "nobody", "OPTIONS": {"region": "eu"}}
    Site(entry_for(small_cluster.url) | entry).script(WORK)


def test_a_role_is_assumed_through_a_pooler(small_cluster, missing):
    try:
        with pgbouncer(small_cluster, pool_mode="transaction", default_pool_size=5) as url:
            Site(entry_for(url) | {"OPTIONS": {"assume_role": "owner"}}).script(WORK)
    except Missing as error:
        missing(str(error))


@pytest.mark.parametrize(("options", "seconds"), [({}, 600), ({"timeout": 7}, 7)])
def test_on_sqlite_a_job_waits_longer_for_the_lock_than_a_request(sqlite_site, options, seconds):
    sqlite_site.entry["OPTIONS"] = options
    sqlite_site.script(f"""
        @runtime.task
        def patience() -> int:
            return connection.cursor().execute("PRAGMA busy_timeout").fetchone()[0]

        manage("migrate", "queue_runtime", verbosity=0)
        handle = patience.enqueue_sync()
        runtime.work_sync(until_idle=True)
        assert handle.result_sync() == {seconds}000
        assert patience.fn() == {options.get("timeout", 5)}000
    """)
