from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import Task, beat, signals
from celery.schedules import crontab

from queue_runtime import ConfigurationError
from queue_runtime.testing import harness_sync

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture
def runtime(db):
    return db.runtime()


def test_entries_fire_as_tasks_with_their_options(db, app, runtime):
    requests = []
    note = app.task(lambda self, n: requests.append(self.request), name="note", bind=True)
    options = {"queue": "ticks", "priority": 3, "expires": 600}
    app.conf.beat_schedule = {
        "often": {"task": "note", "args": [1], "schedule": timedelta(hours=1), "options": options}
    }
    app.add_periodic_task(crontab(0, 0, "mon", 1, 1), note.s("a long name" * 20))
    with harness_sync(runtime, db.url, now=datetime(2030, 6, 1, tzinfo=UTC)) as t:
        for _ in range(3):
            t.drain()
            t.advance(3600)
        jobs = runtime.jobs.list_sync(kinds=["note"], states=["completed"])
    assert [(job.queue, job.priority) for job in jobs] == [("ticks", -3)] * 2
    assert [request.args for request in requests] == [[1], [1]]
    assert len({request.id for request in requests}) == 2


def test_a_crontab_is_next_due_when_celery_says(db, app, runtime, add):
    now = datetime(2030, 6, 1, 12, 7, tzinfo=BERLIN)
    app.conf.timezone = "Europe/Berlin"
    fields = [
        {"minute": minute, "hour": hour, "day_of_week": weekdays, "day_of_month": days}
        for minute, hour in [("*/25", "*"), (30, "7,22")]
        for weekdays in ("*", "fri", "sun,wed")
        for days in ("*", 13, "2-30/9", 31)
    ]
    app.conf.beat_schedule = {
        f"{n:02}": {"task": "add", "args": [1, 1], "schedule": crontab(**given)}
        for n, given in enumerate(fields)
    }
    with harness_sync(runtime, db.url, now=now) as t:
        t.drain()
        ours = [schedule.next_run_at for schedule in runtime.schedules.list_sync()]
    waits = [crontab(**f, nowfun=lambda: now, app=app).remaining_estimate(now) for f in fields]
    assert ours == [now.astimezone(UTC) + wait for wait in waits]


def test_an_entry_that_cannot_be_a_schedule_is_refused(app, add, drain):
    class Moonrise(crontab):
        pass

    app.conf.beat_schedule = {"odd": {"task": "add", "args": [1, 1], "schedule": Moonrise()}}
    with pytest.raises(ConfigurationError, match=r"'odd' in beat_schedule.*set beat_scheduler"):
        drain()


def test_celery_beat_and_the_workers_never_both_fire_an_entry(app, runtime, add, drain):
    app.conf.beat_schedule = {"sum": {"task": "add", "args": [1, 1], "schedule": 60}}
    with pytest.raises(SystemExit, match="each entry twice"):
        signals.beat_init.send(sender=beat.Service(app))

    app.conf.beat_scheduler = "celery.beat:Scheduler"
    signals.beat_init.send(sender=beat.Service(app))
    scheduler = beat.Scheduler(app)
    result = scheduler.apply_async(scheduler.schedule["sum"], producer=scheduler.producer)
    drain()
    assert (result.get(), runtime.schedules.list_sync()) == (2, [])


def tick(db, runtime):
    with harness_sync(runtime, db.url, now=datetime(2030, 6, 1, tzinfo=UTC)) as t:
        t.drain()
        t.advance(3600)
        t.drain()
        return runtime.jobs.list_sync(kinds=["sweep"])


def test_an_entry_may_return_what_has_no_json_form(db, app, runtime):
    app.task(lambda: object(), name="sweep", ignore_result=True)
    app.conf.beat_schedule = {"hourly": {"task": "sweep", "schedule": 3600}}
    assert [job.state for job in tick(db, runtime)] == ["completed"]


@pytest.mark.parametrize("how", ["base class", "signal"])
def test_a_tick_passes_through_the_applications_sending_code(db, app, runtime, connect, how):
    seen = []

    class Stamped(Task):
        def apply_async(self, *args, headers, **options):
            return super().apply_async(*args, headers={**headers, "by": how}, **options)

    base = Stamped if how == "base class" else Task
    app.task(lambda self: seen.append(self.request.by), name="sweep", bind=True, base=base)
    if how == "signal":
        connect(signals.before_task_publish, lambda headers, **_: headers.update(by=how))
    app.conf.beat_schedule = {"hourly": {"task": "sweep", "schedule": 3600}}
    assert (len(tick(db, runtime)), seen) == (1, [how])
