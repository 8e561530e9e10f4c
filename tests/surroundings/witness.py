"""Runs among the tests, and records what they really ran on."""

import asyncio
import os
import platform
import sqlite3

import psycopg

from tests.support.databases import POOLER_URL


async def test_what_the_tests_run_on(postgres, record_property):
    ((server,),) = postgres.sql("SHOW server_version")
    record_property("python", platform.python_version())
    record_property("sqlite", sqlite3.sqlite_version)
    record_property("postgres", server.split()[0])
    record_property("loop", type(asyncio.get_running_loop()).__module__.partition(".")[0])
    if pooler := os.environ.get(POOLER_URL):
        assert postgres.url.startswith(pooler)
        with psycopg.connect(pooler, dbname="pgbouncer", autocommit=True) as console:
            (version,) = console.execute("SHOW VERSION").fetchone()
            settings = {row[0]: row[1] for row in console.execute("SHOW CONFIG")}
        assert settings["pool_mode"] == "transaction"
        async with postgres.runtime() as runtime:
            notified = await runtime.database.notification_delay(timeout=5) is not None
        record_property("pooler", f"{version}, {'listen_url' if notified else 'polling'}")
