"""`manage.py migrate`, `check` and `queue`."""

import json

import pytest

from queue_runtime import DatabaseError, Runtime
from queue_runtime.django.database.addresses import url_of
from tests.django.sites import Site, entry_for


def test_migrate_makes_upgrades_and_never_drops_the_tables(site):
    site.script("""
        import io
        from django.contrib.auth.models import Permission
        from queue_runtime import SchemaError

        def said(*args):
            manage(*args, stdout=(out := io.StringIO()))
            return out.getvalue()

        def version():
            return runtime.database.status_sync().version

        def refusal():
            try:
                tasks.ship.enqueue_sync(1)
            except SchemaError as error:
                return str(error)

        assert "run `manage.py migrate`" in refusal()
        assert "ALTER TABLE queue_runtime_jobs" in said("sqlmigrate", "queue_runtime", "0002")
        said("migrate", "queue_runtime", "0001")
        assert version() == 1 and "run `manage.py migrate`" in refusal()
        said("migrate")
        status = runtime.database.status_sync()
        assert (status.version, status.unbuilt) == (status.latest, [])
        ours = Permission.objects.filter(content_type__app_label="queue_runtime")
        assert {p.codename for p in ours} == {"view_queue", "change_queue"}

        job = tasks.ship.enqueue_sync(1)
        assert "No changes" in said("makemigrations", "--check", "--dry-run")
        said("dumpdata", "--all")
        said("flush", "--no-input")
        said("migrate", "queue_runtime", "zero")
        said("migrate")
        assert job.job_sync().state == "available"
    """)


def test_the_queue_may_have_a_database_and_a_schema_of_its_own(site, tmp_path):
    other = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "other.db")}
    site.settings["DATABASES"] = {"default": other, "jobs": site.entry}
    site.settings["QUEUE_RUNTIME"] = {"DATABASE": "jobs", "SCHEMA": "my jobs", "max_payload": 100}
    site.script("""
        from queue_runtime import Call, InvalidInput

        manage("migrate", verbosity=0)
        assert "queue_runtime_jobs" not in connection.introspection.table_names()
        manage("migrate", database="jobs", verbosity=0)
        with transaction.atomic("jobs"):
            tasks.ship.enqueue_sync(0)
            transaction.set_rollback(True, "jobs")
        job = tasks.ship.enqueue_sync(Order.objects.create().pk)
        runtime.work_sync(until_idle=True)
        assert (job.result_sync(), runtime.jobs.count_sync()) == ("shipped", 1)
        try:
            runtime.enqueue_sync(Call("big", {"text": "x" * 100}))
        except InvalidInput:
            pass
        else:
            raise AssertionError("max_payload was ignored")
    """)


def test_the_command_line_works_on_the_project(site):
    site.script("""
        manage("migrate", verbosity=0)
        Order.objects.create()
        from shop.elsewhere import double
        double.enqueue(21)
        tasks.add.using(queue_name="mail").enqueue(1, 2)
        tasks.add.using(backend="patient").enqueue(3, 4)
        manage("queue", "enqueue", "ship", '{"pk": 1}')
    """)
    site.manage("queue", "worker", "--processes=1", "--until-idle", "--settings=settings")
    jobs = json.loads(site.manage("queue", "jobs", "list", "--json"))
    assert {job["result"] for job in jobs} == {42, 3, 7, "shipped"}


def test_the_command_line_reports_mistakes(sqlite_site):
    assert "manage.py migrate" in sqlite_site.manage("queue", "worker", fails=True)
    assert "manage.py queue [OPTIONS] COMMAND" in sqlite_site.manage("help", "queue")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"QUEUE_RUNTIME": {"DATABSE": "default"}, "ROOT_URLCONF": "cases.hidden_dashboard"},
            ["E001", "did you mean 'DATABASE'?", "E005", "hides the dashboard", "E003", "'wrong'"],
        ),
        ({"QUEUE_RUNTIME": {"DATABASE": "postgres://u:secret@h/d"}}, ["which has 'default'"]),
        (
            {
                "QUEUE_RUNTIME": {"MIDDLEWARE": ["shop.Nothing"]},
                "TASKS": {
                    "default": {
                        "BACKEND": "queue_runtime.django.TaskBackend",
                        "QUEUES": [],
                        "OPTIONS": {"max_attempts": 0},
                    },
                    "patient": {"BACKEND": "queue_runtime.django.TaskBackend"},
                    "hasty": {"BACKEND": "queue_runtime.django.TaskBackend"},
                },
            },
            ["E001", "cannot be imported", "E004", "TASKS['default']: max_attempts"],
        ),
        ({"DATABASES": {"default": {}}}, ["needs SQLite or Postgres"]),
    ],
)
def test_mistakes_show_in_check(sqlite_site, settings, said):
    output = Site(sqlite_site.entry, **settings).manage("check", fails=True)
    assert [words for words in said if words not in output] == [], output
    assert "secret" not in output and "Traceback" not in output


class Wrapper:
    def __init__(self, vendor, **entry):
        blank = dict.fromkeys(["NAME", "USER", "PASSWORD", "HOST", "PORT"], "")
        self.vendor, self.settings_dict = vendor, {**blank, "OPTIONS": {}, **entry}


def test_postgres_settings_reach_the_server(postgres):
    options = {"pool": {"max_size": 4}, "isolation_level": 4, "application_name": "a+b c&d"}
    entry = entry_for(postgres.dsn)
    entry["PASSWORD"] = entry["PASSWORD"] or "p@ss/w?rd &x=1"
    role = {"assume_role": "pg_monitor", "options": "-c search_path=pg_catalog"}
    runtime = Runtime(url_of(Wrapper("postgresql", **entry, OPTIONS=options | role)))
    assert "rd" not in runtime.database.url.replace("password", "")
    with pytest.raises(DatabaseError, match="permission denied for schema pg_catalog"):
        runtime.database.migrate_sync()
