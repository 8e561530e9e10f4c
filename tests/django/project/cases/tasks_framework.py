from datetime import UTC, datetime, timedelta

from django.db import transaction
from django.test import TestCase, override_settings
from shop import tasks
from shop.models import Order

from queue_runtime import JobCancelled
from queue_runtime.django import TaskBackend, runtime
from queue_runtime.django.tasks_framework import framework
from queue_runtime.django.testing import harness

signals, errors = framework("signals"), framework("exceptions")
NOW = datetime(2030, 1, 1, tzinfo=UTC)


class Backend(TestCase):
    def setUp(self):
        self.t = self.enterContext(harness(now=NOW))
        self.heard = []
        for name in ("enqueued", "started", "finished"):
            self.listen(getattr(signals, f"task_{name}"), self.hear)

    def listen(self, signal, receiver):
        signal.connect(receiver, TaskBackend)
        self.addCleanup(signal.disconnect, receiver, TaskBackend)

    def hear(self, task_result, **signal):
        self.heard.append((task_result.id, task_result.status))
        self.last = task_result

    def statuses(self):
        return [status for _, status in self.heard]

    def test_a_result(self):
        result = tasks.add.enqueue(1, b=2)
        self.assertEqual((result.status, result.args, result.kwargs), ("READY", [1], {"b": 2}))
        self.assertEqual([job.kind for job in self.t.enqueued()], ["shop.tasks.add"])
        self.t.drain()
        result.refresh()
        self.assertEqual(
            (result.status, result.return_value, result.attempts), ("SUCCESSFUL", 3, 1)
        )
        self.assertEqual({result.enqueued_at, result.started_at, result.finished_at}, {NOW})
        self.assertEqual(tasks.add.get_result(result.id).task, tasks.add)
        self.assertEqual(self.heard, [(result.id, s) for s in ("READY", "RUNNING", "SUCCESSFUL")])
        self.assertEqual(self.last.return_value, 3)

    def test_values_are_what_json_makes_of_them(self):
        result = tasks.echo.enqueue((1, 2), task={1: b"x"}, ctx=None)
        self.t.drain()
        result.refresh()
        self.assertEqual(result.return_value, [[[1, 2]], {"task": {"1": "x"}, "ctx": None}])
        with self.assertRaises(TypeError):
            tasks.echo.enqueue(NOW)
        self.assertEqual(self.t.enqueued(), [])

    def test_an_async_task_in_another_queue(self):
        result = tasks.state_of.enqueue(Order.objects.create().pk)
        self.t.drain(["default"])
        self.assertEqual(self.statuses(), ["READY"])
        self.t.drain(["mail"])
        self.assertEqual(tasks.state_of.get_result(result.id).return_value, "new")

    def test_higher_priorities_go_first(self):
        ids = {p: tasks.add.using(priority=p).enqueue(1).id for p in (0, -100, 100)}
        self.t.drain(concurrency=1)
        started = [id for id, status in self.heard if status == "RUNNING"]
        self.assertEqual(started, [ids[100], ids[0], ids[-100]])
        self.assertEqual(tasks.add.get_result(ids[-100]).task.priority, -100)

    def test_deferral(self):
        later = NOW + timedelta(hours=1)
        aware = tasks.add.using(run_after=later).enqueue(1)
        with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
            local = later.replace(tzinfo=None) + timedelta(hours=9)
            naive = tasks.add.using(run_after=local).enqueue(1)
            self.assertEqual(tasks.add.get_result(naive.id).task.run_after, local)
        self.assertEqual(tasks.add.get_result(aware.id).task.run_after, later)
        self.t.advance(3599)
        self.t.drain()
        self.assertEqual(len(self.t.enqueued()), 2)
        self.t.advance(1)
        self.t.drain()
        self.assertEqual(self.t.enqueued(), [])

    def test_an_error_is_final_and_is_logged_with_its_traceback(self):
        for task, argument, cls in ((tasks.add, "a", TypeError), (tasks.find, 0, None)):
            result = task.enqueue(argument)
            with self.assertLogs(framework().__name__) as logs, self.assertLogs("queue_runtime"):
                self.t.drain(raise_errors=False)
            result.refresh()
            ((error,), (told,)) = result.errors, self.last.errors
            self.assertEqual((result.status, self.last.status), ("FAILED", "FAILED"))
            self.assertEqual(error.exception_class_path, told.exception_class_path)
            self.assertIn("Traceback", error.traceback)
            self.assertIsInstance(logs.records[-1].exc_info[1], cls or Order.DoesNotExist)
        self.assertEqual(error.exception_class_path, "shop.models.Order.DoesNotExist")

    def test_task_finished_says_what_was_stored_however_the_task_ended(self):
        for task in (tasks.too_slow, tasks.leave, tasks.too_large):
            result = task.enqueue()
            self.heard.clear()
            with self.assertLogs(framework().__name__), self.assertLogs("queue_runtime"):
                self.t.drain(raise_errors=False)
            result.refresh()
            self.assertEqual(self.statuses(), ["RUNNING", "FAILED"])
            self.assertEqual((result.status, result.errors), ("FAILED", self.last.errors))

    def test_retries_and_the_context(self):
        result = tasks.second_try.enqueue()
        with self.assertLogs("queue_runtime"):
            self.t.drain(raise_errors=False)
        result.refresh()
        self.assertEqual((result.status, result.errors[0].exception_class), ("READY", ValueError))
        self.t.advance(600)
        self.t.drain()
        result.refresh()
        self.assertEqual(result.return_value, [2, result.id, "RUNNING"])
        self.assertEqual((result.started_at, result.last_attempted_at), (NOW, self.t.now))
        self.assertEqual(self.statuses(), ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"])

    def test_a_receivers_error_does_not_fail_the_task(self):
        def broken(**signal):
            raise RuntimeError

        self.listen(signals.task_finished, broken)
        result = tasks.add.enqueue(1)
        with self.assertLogs("django.dispatch"):
            self.t.drain()
        self.assertEqual(tasks.add.get_result(result.id).return_value, 1)

    def test_a_cancelled_task_has_failed(self):
        result = tasks.add.enqueue(1)
        runtime.jobs.cancel_sync(int(result.id))
        result.refresh()
        self.assertEqual(
            (result.status, result.errors[-1].exception_class), ("FAILED", JobCancelled)
        )

    def test_results_that_do_not_exist(self):
        with transaction.atomic():
            rolled_back = tasks.add.enqueue(1).id
            transaction.set_rollback(True)
        with self.assertRaises(errors.TaskResultDoesNotExist):
            tasks.add.get_result(rolled_back)
        others = [str(tasks.ship.enqueue_sync(1).id), tasks.second_try.enqueue().id]
        for id in ("", "x", "-1", "0", "9" * 5000, None, *others):
            with self.assertRaises(errors.TaskResultDoesNotExist):
                tasks.add.get_result(id)
        with self.assertRaises(errors.TaskResultMismatch):
            tasks.add.get_result(tasks.echo.enqueue().id)

    def test_a_job_cannot_name_a_function_that_is_no_task(self):
        job = runtime.jobs.cancel_sync(int(tasks.add.enqueue().id))
        edited = {"django_task": {**job.args["django_task"], "task": "os.getcwd"}}
        runtime.jobs.retry_sync(job.id, edited)
        with self.assertRaisesMessage(ImportError, "os.getcwd"), self.assertLogs("queue_runtime"):
            self.t.drain()


class AsyncCalls(TestCase):
    async def test_enqueue_and_get_result(self):
        result = await tasks.add.aenqueue(1, 2)
        async with harness() as t:
            await t.drain()
        await result.arefresh()
        self.assertEqual(result.return_value, 3)
