"""`Runtime(password=)`, on a server that really checks passwords."""

import pytest

from queue_runtime import Call, ConfigurationError, DatabaseUnavailable, InvalidInput, Runtime
from tests.support.waiting import soon


@pytest.fixture
def guarded(server, cluster):
    """A role's URL, with no password, and a function that changes its password and evicts it."""
    role, rules = server.schema, cluster.data / "pg_hba.conf"
    before = rules.read_text()
    rules.write_text(f"host all {role} 127.0.0.1/32 scram-sha-256\n{before}")
    server.sql(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'first'")
    server.sql("SELECT pg_reload_conf()")

    def rotate(password):
        server.sql(f"ALTER ROLE {role} PASSWORD '{password}'")
        server.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = ?", role
        )

    yield server.url.replace("postgres@", f"{role}@"), rotate
    rules.write_text(before)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_worker_goes_on_after_its_password_has_changed(server, guarded, is_async):
    url, rotate = guarded
    current = "first"

    async def fetch():
        return current

    runtime = Runtime(url, password=fetch if is_async else lambda: current)
    runtime.task(lambda: "pong", name="ping")
    async with server.runtime() as producer, runtime.worker(poll_interval=0.05):
        assert await soon((await producer.enqueue(Call("ping"))).result()) == "pong"
        rotate(current := "se/c@ond &=")
        assert await soon((await producer.enqueue(Call("ping"))).result()) == "pong"
    with pytest.raises(ConfigurationError, match="password authentication failed"):
        await Runtime(url, password=lambda: "first").jobs.count()


async def test_a_function_that_fails_is_an_outage_and_its_words_are_not_shown(guarded):
    def vault():
        raise OSError("token hunter2 has expired")

    with pytest.raises(DatabaseUnavailable, match=r"credentials failed with OSError$"):
        await Runtime(guarded[0], password=vault).jobs.count()
    with pytest.raises(ConfigurationError, match="gave a NoneType"):
        await Runtime(guarded[0], password=lambda: None).jobs.count()
    with pytest.raises(InvalidInput, match="must be a function") as raised:
        Runtime(guarded[0], password="hunter2")
    assert "hunter2" not in str(raised.value)


async def test_it_is_not_sent_to_a_server_that_is_opened_in_place_of_the_runtimes_own(server):
    asked = []
    runtime = Runtime("postgresql://127.0.0.1/own", password=lambda: asked.append(1) or "secret")
    async with runtime.open(server.url):
        assert (await runtime.jobs.count(), asked) == (0, [])
