import pickle
import threading

import pytest
from celery import chain, chord, group, signals
from celery.exceptions import ChordError, TaskRevokedError, TimeoutError
from kombu.exceptions import EncodeError

from queue_runtime import InvalidInput
from tests.support.waiting import PATIENCE


@pytest.fixture
def echo(app):
    return app.task(lambda value: value, name="echo")


def test_a_task_reports_its_progress(app, working):
    heard, seen = [], threading.Event()

    @app.task(name="export", bind=True)
    def export(self):
        self.update_state(state="PROGRESS", meta={"done": 1})
        seen.wait(PATIENCE)
        return "done"

    def hear(meta):
        heard.append((meta["status"], meta["result"]))
        seen.set()

    result = export.delay()
    with pytest.raises(TimeoutError):
        result.get(timeout=0.01)
    with working():
        assert result.get(PATIENCE, on_message=hear) == "done"
    assert heard == [("PROGRESS", {"done": 1}), ("SUCCESS", "done")]
    assert pickle.loads(pickle.dumps(result)).get() == "done"
    result.forget()
    assert result.state == "PENDING"


def test_a_hook_that_hears_of_a_success_finds_its_result_stored(app, add, drain, connect):
    seen = []
    connect(signals.task_postrun, lambda task_id, **_: seen.append(app.AsyncResult(task_id).result))
    add.delay(1, 2)
    drain()
    assert seen == [3]


def test_a_group_can_be_saved_and_restored(app, add, drain):
    saved = group(add.s(n, n) for n in range(3))()
    saved.save()
    drain()
    assert app.GroupResult.restore(saved.id).get() == [0, 2, 4]


def test_chords_of_every_shape_need_no_polling_task(db, app, runtime, add, echo, drain):
    @app.task(name="grow", bind=True)
    def grow(self):
        self.add_to_chord(add.s(5, 5))
        return 0

    @app.task(name="fan_out", bind=True)
    def fan_out(self):
        raise self.replace(group(add.s(1, 1), add.s(2, 2)))

    pair = [add.s(1, 1), add.s(2, 2)]
    cases = [
        (chord((add.s(n, 0) for n in range(20)), echo.s()), list(range(20))),
        (chord([], echo.s()), []),
        (chord([add.s(1, 1) | add.s(1), chord(pair, echo.s())], echo.s()), [3, [2, 4]]),
        (chord([add.s(0, 0), chord(pair, group(echo.s(), echo.s()))], echo.s()), None),
        (chord([fan_out.s(), add.s(0, 1).set(ignore_result=True)], echo.s()), [[2, 4], 1]),
        (chord([grow.s()], echo.s()), [0, 10]),
    ]
    results = [canvas.delay() for canvas, _ in cases]
    drain()
    for result, (_, expected) in zip(results, cases, strict=True):
        found = result.get(timeout=0)
        if expected is None:
            assert found == [0, [[2, 4], [2, 4]]]
        else:
            assert (sorted(found) if expected == [0, 10] else found) == expected
    assert runtime.jobs.count_sync(kinds=["celery.chord_unlock"]) == 0
    assert db.sql("SELECT count(*) FROM queue_runtime_entry_members") == [(0,)]


def test_a_part_that_runs_twice_counts_once(runtime, add, echo, drain):
    result = chord([add.s(1, 1), add.s(2, 2).set(countdown=3600)], echo.s())()
    first, delayed = runtime.jobs.ids_sync()
    for id in (None, first, delayed, delayed):
        assert result.ready() == (runtime.jobs.get_sync(delayed).state == "completed")
        if id:
            runtime.jobs.retry_sync(id)
        drain()
    assert (result.get(), runtime.jobs.count_sync(kinds=["echo"])) == ([2, 4], 1)


def test_a_failed_chord_calls_its_errback_and_ends_after_a_retry(app, runtime, add, echo, drain):
    errors = []
    on_error = app.task(lambda request, error, traceback: errors.append(error), name="on_error")
    result = chord([add.s(1, 1), add.s(1, "x")], echo.s().on_error(on_error.s()))()
    drain()
    (dead,) = runtime.jobs.list_sync(states=["discarded"])
    runtime.jobs.retry_sync(dead.id)
    drain()
    with pytest.raises(ChordError, match="TypeError"):
        result.get(follow_parents=False)
    assert (len(errors), runtime.jobs.count_sync(kinds=["echo"])) == (1, 0)

    runtime.jobs.retry_sync(dead.id, {**dead.args, "args": [1, 2]})
    drain()
    assert app.AsyncResult(result.id).get() == [2, 3]


def test_waiting_for_a_chord_raises_the_error_of_its_part(add, fail, echo, drain):
    result = chord([add.s(1, 1), fail.s()], echo.s())()
    with pytest.raises(KeyError):
        result.get(PATIENCE, on_interval=lambda *_: drain())


@pytest.mark.parametrize("has_had_a_worker", [False, True])
def test_a_job_that_an_operator_ends_is_reported_once_and_leaves_nothing_pending(
    app, runtime, add, echo, drain, connect, has_had_a_worker
):
    heard, cases, jobs = [], [], runtime.jobs
    connect(signals.task_revoked, lambda request, **_: heard.append(request.id))
    if has_had_a_worker:
        drain()
    endings = {
        "purge": lambda id: app.control.purge(),
        "cancel": jobs.cancel_sync,
        "delete": jobs.delete_sync,
        "cancel and delete": lambda id: (jobs.cancel_sync(id), jobs.delete_sync(id)),
        "delete many": lambda id: jobs.delete_many_sync(ids=[id]),
    }
    shapes = {
        "alone": lambda first: first,
        "chain": lambda first: first | add.s(1) | add.s(1),
        "chord": lambda first: chord([first, add.s(2, 2)], echo.s()),
        "chain in a chord": lambda first: chord([first | add.s(1), add.s(2, 2)], echo.s()),
    }
    for ending, end in endings.items():
        for shape in shapes if ending in ("cancel", "delete") else ["chord"]:
            id = f"{ending}: {shape}"
            cases.append((id, shapes[shape](add.s(1, 1).set(task_id=id, countdown=3600)).delay()))
            end(*jobs.ids_sync(tags_any=[f"celery:{id}"]))
    drain()
    assert sorted(id for id in heard if ":" in id) == sorted(id for id, _ in cases)
    for id, result in cases:
        assert app.AsyncResult(id).state == "REVOKED", id
        assert result.state == ("FAILURE" if "chord" in id else "REVOKED"), id
        assert "TaskRevokedError" in repr(result.result), id


def test_deleting_the_job_of_a_task_that_no_worker_has_is_reported(app, runtime, drain):
    result = app.send_task("removed")
    assert runtime.jobs.reap_sync("removed", lambda jobs: [False]) == 1
    drain()
    assert isinstance(result.result, TaskRevokedError)


def test_a_success_is_stored_in_celerys_own_form(app, drain):
    app.conf.timezone, requests = "Asia/Tokyo", []
    note = app.task(lambda self: requests.append(self.request), name="note", bind=True)
    chain(note.si(), group(note.si(), note.si()))()
    drain()
    assert len(requests) == 3
    for request in requests:
        stored = app.backend.decode(app.backend.get(app.backend.get_key_for_task(request.id)))
        own = app.backend._get_result_meta(None, "SUCCESS", None, request)
        own = app.backend.decode(app.backend.encode({**own, "task_id": request.id}))
        assert stored.pop("date_done")[-6:] == own.pop("date_done")[-6:]
        assert stored == own


def test_an_application_keeps_its_own_backend(db, app, add, echo, working, tmp_path):
    app.conf.update(result_backend=f"file://{tmp_path}", result_chord_retry_interval=0.05)
    with working():
        result = chain(add.s(1, 1), echo.s())()
        assert result.get(PATIENCE, interval=0.01) == 2
    assert (tmp_path / f"celery-task-meta-{result.id}").exists()
    assert db.sql("SELECT count(*) FROM queue_runtime_entries") == [(0,)]


@pytest.mark.parametrize("backend", ["rpc://", "redis://old.invalid:6379/1"])
def test_results_that_lived_in_the_broker_move_with_it(app, add, drain, backend):
    app.conf.update(broker_url="redis://old.invalid:6379/0", result_backend=backend)
    assert app.backend.as_uri().startswith("queue-runtime:")
    result = add.delay(1, 1)
    drain()
    assert result.get() == 2


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
@pytest.mark.parametrize("has_backend", [False, True])
def test_a_result_that_cannot_be_stored_fails_only_if_results_were_asked_for(
    app, runtime, drain, has_backend
):
    app.conf.result_backend = "rpc://" if has_backend else None
    values, errors = [object(), "x" * 100_001], [EncodeError, InvalidInput]

    @app.task(name="export", bind=True)
    def export(self, n):
        self.update_state(state="PROGRESS", meta=None if has_backend else values[n])
        return values[n]

    results = [export.delay(0), export.delay(1)]
    drain()
    states = [job.state for job in runtime.jobs.list_sync(kinds=["export"])]
    assert states == ["discarded" if has_backend else "completed"] * 2
    for result, error in zip(results, errors, strict=True):
        with pytest.raises(error):
            result.get(PATIENCE)


def test_a_cancel_that_is_undone_at_once_leaves_no_trace(runtime, add, echo, drain, connect):
    heard = []
    connect(signals.task_revoked, lambda request, **_: heard.append(request.id))
    drain()
    result = chord([add.s(1, 1), add.s(2, 2)], echo.s())()
    first = runtime.jobs.ids_sync()[0]
    runtime.jobs.cancel_sync(first)
    runtime.jobs.retry_sync(first)
    drain()
    assert (heard, result.get(PATIENCE)) == ([], [2, 4])
