"""What is set up wrongly is a `ConfigurationError`, and what may pass is `DatabaseUnavailable`."""

import asyncio
import shutil

import pytest

from queue_runtime import ConfigurationError, DatabaseError, DatabaseUnavailable, Runtime
from tests.support.cluster import free_port
from tests.support.command_line import command_line


def set_tls(cluster, value):
    cluster.run("psql", cluster.url, "-c", f"ALTER SYSTEM SET ssl = {value}")
    cluster.stop()
    cluster.start()


@pytest.fixture
def certificate(cluster, missing):
    """The server's own, which is for the name "localhost" alone."""
    openssl = shutil.which("openssl") or missing("openssl was not found")
    cluster.run(
        openssl,
        *("req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=localhost"),
        *("-addext", "subjectAltName=DNS:localhost"),
        *("-keyout", cluster.data / "server.key", "-out", cluster.data / "server.crt"),
    )
    set_tls(cluster, "on")
    yield cluster.data / "server.crt"
    set_tls(cluster, "off")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=typo", "sslmode must be one of disable, allow"),
        ("channel_binding=typo", "channel_binding must be one of"),
        ("sslmode=require", "does not offer TLS"),
        ("sslmode=verify-ca&sslrootcert={tmp}/gone.pem", "sslrootcert file .*gone.pem"),
        ("sslcert={tmp}/gone.pem", "sslcert file .*gone.pem"),
        ("sslmode=require&sslrootcert={tmp}", "sslrootcert file .* cannot be read"),
        ("sslmode=require&sslrootcert={tmp}/notes.txt", "TLS could not .* check sslrootcert"),
        ("ssl_min_protocol_version=9", "TLS version"),
        ("target_session_attrs=typo", "target_session_attrs"),
        ("no_such_setting=1", "no_such_setting"),
        ("dbname=no_such_database", "no_such_database"),
    ],
)
async def test_a_wrong_setting_is_a_configuration_error(server, tmp_path, options, cause):
    (tmp_path / "notes.txt").write_text("no certificate")
    with pytest.raises(ConfigurationError, match=cause) as raised:
        await Runtime(f"{server.url}&{options.format(tmp=tmp_path)}").jobs.count()
    assert not isinstance(raised.value, DatabaseUnavailable)


def test_a_worker_with_a_wrong_setting_exits_with_the_cause(server, tmp_path):
    (tmp_path / "app.py").write_text(
        "from queue_runtime import Runtime\n"
        "runtime = Runtime()\n"
        "@runtime.task\n"
        "def t() -> None: ..."
    )
    done = command_line(f"{server.url}&sslmode=require", "worker", "app:runtime", cwd=tmp_path)
    assert done.returncode
    assert "does not offer TLS" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("reply", [b"", b"S"])
async def test_a_handshake_that_is_cut_short_is_an_outage(reply):
    async def stop_midway(reader, writer):
        await reader.readexactly(8)
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(stop_midway, "127.0.0.1", 0) as stopping:
        port = stopping.sockets[0].getsockname()[1]
        with pytest.raises(DatabaseUnavailable):
            await Runtime(f"host=127.0.0.1 port={port} sslmode=require").jobs.count()


async def test_a_missing_socket_or_one_host_that_is_down_is_an_outage(cluster, tmp_path):
    with pytest.raises(DatabaseUnavailable):
        await Runtime(f"host={tmp_path} sslmode=require sslcert={tmp_path}/gone").jobs.count()
    both = f"host=127.0.0.1,127.0.0.1 port={free_port()},{cluster.port} sslmode=require"
    with pytest.raises(DatabaseUnavailable, match="does not offer TLS"):
        await Runtime(both).jobs.count()


async def test_the_certificate_is_checked_against_host_and_not_hostaddr(server, certificate):
    url = f"{server.url}&sslmode=verify-full&sslrootcert={certificate}&hostaddr=127.0.0.1"
    assert await Runtime(f"{url}&host=localhost").jobs.count() == 0
    with pytest.raises(ConfigurationError, match="certificate was not accepted") as raised:
        await Runtime(f"{url}&host=elsewhere.localhost").jobs.count()
    assert isinstance(raised.value, DatabaseError)


def on_either_event_loop(main):
    for make_loop in (asyncio.new_event_loop, pytest.importorskip("uvloop").new_event_loop):
        with asyncio.Runner(loop_factory=make_loop) as runner:
            runner.run(main())


def test_pipelines_work_over_tls(server, certificate):
    async def drain():
        runtime = Runtime(f"{server.url}&sslmode=require")

        @runtime.task
        async def echo(text: str) -> str:
            return text

        async with runtime.worker():
            texts = ["é" * size for size in (0, 10, 300_000)]
            handles = [await echo.using(group="one").enqueue(text) for text in texts]
            assert [await handle.result(timeout=30) for handle in handles] == texts

    on_either_event_loop(drain)


def test_an_ended_connection_fails_no_call_however_much_of_that_was_read(server, certificate):
    async def count():
        async with Runtime(f"{server.url}&sslmode=require") as runtime:
            for passes in range(6):
                server.end_backends()
                for _ in range(passes):
                    await asyncio.sleep(0)
                assert await runtime.jobs.count() == 0

    on_either_event_loop(count)
