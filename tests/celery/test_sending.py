import math
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import Celery, Task, chord, group, signals
from kombu import Exchange, Queue
from kombu.common import Broadcast
from kombu.exceptions import ContentDisallowed, OperationalError

from queue_runtime import ConfigurationError, InvalidInput, Runtime
from queue_runtime.celery import adopt, transaction

unpickled = []


def test_a_task_becomes_a_job_that_can_be_read_and_found(runtime, add, drain):
    result = add.delay(2, b=3)
    (job,) = runtime.jobs.list_sync(args={"kwargs.b": 3}, search=result.id)
    assert (job.kind, job.queue, job.args["args"]) == ("add", "celery", [2])
    assert result.state == "PENDING"
    drain()
    assert result.get() == runtime.jobs.get_sync(job.id).result == 5


def nested(depth):
    return [nested(depth - 1)] if depth else []


def test_whatever_celery_can_send_arrives_equal(app, drain):
    app.conf.accept_content = ["json", "pickle"]
    echo = app.task(lambda value: value, name="echo")
    values = [Decimal("1.10"), uuid4(), datetime.now(UTC), b"\xff", math.inf, 10**40, 0.1]
    values += ["a\0b", nested(120), {"b": 1, "a": None}, {"$decimal": "1"}, "\ud800"]
    forms = [{}, {"compression": "gzip"}, {"serializer": "pickle"}]
    results = [echo.apply_async([value], **form) for form in forms for value in values]
    drain()
    assert [result.get() for result in results] == values * len(forms)


class Trap:
    def __reduce__(self):
        return note_unpickling, ()


def note_unpickling():
    unpickled.append(True)


def test_nothing_is_unpickled_unless_it_is_accepted(app, runtime, add, drain):
    result = add.apply_async([Trap(), 1], serializer="pickle")
    drain()
    assert isinstance(result.get(propagate=False), ContentDisallowed)
    assert runtime.jobs.count_sync(kinds=["add"], states=["discarded"]) == 1
    assert not unpickled


def test_arguments_that_the_sender_hides_are_not_shown(runtime, add, drain):
    result = add.apply_async(["4111", "1111"], argsrepr="(<card>)")
    assert "4111" not in str(runtime.jobs.list_sync()[0].args).replace(result.id, "")
    drain()
    assert result.get() == "41111111"


def test_a_send_joins_the_transaction_that_it_is_given(db, app, runtime, add, drain):
    total = app.task(lambda n: sum(n), name="total")
    with closing(db.connect()) as connection:
        with transaction(connection):
            add.delay(1, 1)
        connection.rollback()
        with transaction(connection):
            result = chord([add.s(1, 2), add.s(3, 4)], total.s())()
            with pytest.raises(InvalidInput, match="until this transaction ends"):
                result.get(timeout=30)
        assert runtime.jobs.count_sync() == 0
        connection.commit()
    drain()
    assert (result.get(), runtime.jobs.count_sync()) == (10, 3)
    with pytest.raises(InvalidInput, match=r"transaction\(tx\)"):
        add.apply_async([1, 1], tx=connection)


def test_countdown_and_eta_are_when_the_job_is_due(app, runtime, add):
    app.conf.timezone = "Asia/Tokyo"
    eta = datetime.now(UTC) + timedelta(days=3)
    add.apply_async([1, 1], eta=eta)
    before = datetime.now(UTC)
    add.apply_async([1, 1], countdown=3600)
    first, second = runtime.jobs.list_sync(states=["scheduled"])
    assert first.run_at == eta
    assert before <= second.run_at - timedelta(hours=1) <= datetime.now(UTC)


@pytest.mark.parametrize(("broker", "order"), [("amqp://", [9, 5, 0]), ("redis://", [0, 5, 9])])
def test_a_priority_means_what_it_did_on_the_old_broker(app, drain, broker, order):
    app.conf.broker_url, ran = broker, []
    note = app.task(lambda n: ran.append(n), name="note")
    for priority in (5, 0, 9):
        note.apply_async([priority], priority=priority)
    drain(concurrency=1)
    assert ran == order


def test_routes_and_bindings_choose_the_queue(app, runtime, add, fail, drain):
    media = Exchange("media", "topic")
    app.conf.task_routes = {"add": {"queue": "sums"}}
    app.conf.task_queues = [
        Queue("celery"),
        Queue("video", media, "video.#"),
        Queue("audit", media, "#.hd"),
        Broadcast("everyone"),
    ]
    add.delay(1, 1)
    add.apply_async([1, 1], exchange="media", routing_key="video.cut.hd")
    assert [job.queue for job in runtime.jobs.list_sync()] == ["sums", "video", "audit"]
    with pytest.raises(InvalidInput, match="would be lost"):
        add.apply_async([1, 1], exchange="media", routing_key="audio")
    with pytest.raises(InvalidInput, match="broadcast"):
        fail.apply_async(queue="everyone")
    drain()
    assert runtime.jobs.count_sync(states=["completed"]) == 3


def test_what_needs_a_broker_is_refused(app, add):
    with pytest.raises(InvalidInput, match="'ping' needs a broker"):
        app.control.ping()
    with pytest.raises(InvalidInput, match="'active' needs a broker"):
        app.control.inspect().active()
    with pytest.raises(InvalidInput, match="not a Celery task"), app.producer_or_acquire() as p:
        p.publish({"hello": 1}, routing_key="chat")
    with pytest.raises(ConfigurationError, match="already been adopted"):
        adopt(app, Runtime())
    with pytest.raises(InvalidInput, match="does not take 'queue'"):
        adopt(Celery(set_as_current=False), Runtime(), queue="mail")


def test_an_outage_is_the_error_that_celery_raises(tmp_path):
    app = Celery(set_as_current=False)
    adopt(app, Runtime(f"postgresql:///none?host={tmp_path}", timeout=0.1))
    with pytest.raises(OperationalError):
        app.send_task("add")


def test_purging_spares_native_jobs(app, runtime, add):
    runtime.task(lambda: None, name="native", queue="celery").enqueue_sync()
    add.delay(1, 1)
    with app.connection_for_read() as connection:
        assert connection.default_channel.queue_declare("celery", passive=True).message_count == 2
        assert connection.default_channel.queue_purge("elsewhere") == 0
    assert app.control.purge() == 1
    assert [job.kind for job in runtime.jobs.list_sync()] == ["native", "celery.report_end"]


def test_a_groups_tasks_share_commits_and_keep_their_order(runtime, add):
    parts = group(add.s(n, 0) if n % 25 else add.s(n, 0) | add.s(0) for n in range(100))
    started = time.monotonic()
    with add.app.producer_or_acquire() as producer:
        parts.apply_async(producer=producer)
        jobs = runtime.jobs.list_sync(limit=200)
    assert [job.args["args"][0] for job in jobs] == list(range(100))
    # A chain ends a commit, and so does each 50 ms.
    assert len({job.created_at for job in jobs}) <= 12 + (time.monotonic() - started) / 0.05


@pytest.mark.parametrize("how", ["base class", "signal"])
def test_code_that_hears_of_a_send_in_a_group_finds_its_job(app, runtime, connect, how):
    found = []

    def look(id):
        found.append(runtime.jobs.count_sync(tags_any=[f"celery:{id}"]))

    class Recorded(Task):
        def apply_async(self, *args, **options):
            look((result := super().apply_async(*args, **options)).id)
            return result

    if how == "signal":
        connect(signals.after_task_publish, lambda headers, **_: look(headers["id"]))
    note = app.task(lambda: None, name="note", base=Recorded if how == "base class" else Task)
    group(note.s() for _ in range(5))()
    assert found == [1] * 5


def test_a_groups_slow_generator_does_not_hold_back_its_tasks(runtime, add):
    stored = []

    def parts():
        for n in range(6):
            time.sleep(0.06)
            stored.append(runtime.jobs.count_sync())
            yield add.s(n, 0)

    group(parts())()
    assert stored[2] == 1  # Celery looks a part or two ahead
    assert stored[-1] >= 3


def test_arguments_that_a_later_task_hides_are_hidden_in_the_first(runtime, add, drain):
    result = (add.s("a", "b") | add.s("hunter2").set(argsrepr="(hidden)")).delay()
    assert "hunter2" not in str(runtime.jobs.list_sync()[0].args)
    drain()
    assert result.get() == "abhunter2"
