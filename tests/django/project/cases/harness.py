from datetime import UTC, datetime, timedelta

from django.db import IntegrityError, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from shop import tasks
from shop.models import Order

from queue_runtime import ConfigurationError, InvalidInput, JobNotFound
from queue_runtime.django import runtime
from queue_runtime.django.testing import harness


def states():
    return list(Order.objects.order_by("pk").values_list("state", flat=True))


class Common:
    """Each test starts by finding that the one before has left nothing."""

    def setUp(self):
        self.assertEqual(runtime.jobs.count_sync(), 0)
        self.assertEqual(runtime.workers.list_sync(), [])
        self.assertEqual([q for q in runtime.queues.list_sync() if q.paused], [])
        self.pk = Order.objects.create().pk

    def test_a_rollback_leaves_no_job(self):
        with transaction.atomic():
            gone = tasks.ship.enqueue_sync(self.pk)
            self.assertEqual(gone.job_sync().state, "available")
            transaction.set_rollback(True)
        with self.assertRaises(JobNotFound):
            gone.job_sync()

    def test_other_changes_roll_back_too(self):
        job = tasks.ship.enqueue_sync(self.pk)
        with transaction.atomic():
            self.assertEqual(runtime.jobs.cancel_many_sync(kinds=["ship"]), 1)
            runtime.queues.pause_sync("default")
            transaction.set_rollback(True)
        self.assertEqual(job.job_sync().state, "available")
        self.assertFalse(runtime.queues.get_sync("default").paused)
        runtime.queues.pause_sync("default")

    def test_searches_see_the_open_transaction(self):
        with transaction.atomic():
            job = tasks.ship.enqueue_sync(self.pk)
            self.assertEqual(runtime.jobs.ids_sync(args={"pk": self.pk}), [job.id])
            self.assertEqual(runtime.jobs.tree_sync(job.id).job.id, job.id)
            self.assertEqual(runtime.jobs.reap_sync("ship", lambda jobs: [False]), 1)
            self.assertEqual(runtime.jobs.list_sync(), [])

    def test_waiting_for_a_job_that_cannot_run_yet_is_refused(self):
        with transaction.atomic(), self.assertRaisesMessage(InvalidInput, "this transaction"):
            tasks.ship.enqueue_sync(self.pk).result_sync()

    def test_steps_commit_with_their_writes(self):
        with harness() as t:
            tasks.check_flows(lambda: t.drain(raise_errors=False))

    def test_handlers_see_the_tests_rows(self):
        kinds = [tasks.ship, tasks.ship_async, tasks.ship_in_steps, tasks.ship_once] * 5
        before_opening = tasks.ship.enqueue_sync(self.pk)
        with harness() as t:
            for kind in kinds:
                kind.enqueue_sync(Order.objects.create().pk)
            self.assertEqual(len(t.enqueued()), 21)
            t.drain()
            self.assertEqual(t.enqueued(), [])
        self.assertEqual(before_opening.result_sync(), "shipped")
        self.assertEqual(states(), ["shipped"] * 21)

    def test_a_workflow_and_a_schedule(self):
        with harness(now=datetime(2030, 1, 1, tzinfo=UTC)) as t:
            workflow = tasks.ship_all.enqueue_sync()
            t.drain()
            self.assertEqual((workflow.result_sync(), states()), (1, ["shipped"]))
            t.advance(timedelta(hours=3))
            t.drain()
            self.assertEqual([job.result for job in runtime.jobs.list_sync(kinds=["count"])], [1])

    def test_a_handlers_rollback_undoes_only_its_own_work(self):
        with harness() as t:
            for regret in [True, False] * 5:
                tasks.reorder.enqueue_sync(regret)
            with self.assertRaisesMessage(LookupError, "regret"), self.assertLogs("queue_runtime"):
                t.drain()
            self.assertEqual(runtime.jobs.count_sync(kinds=["ship"], states=["completed"]), 5)
        self.assertEqual(states(), ["new"] + ["shipped"] * 5)

    def test_a_handlers_on_commit_runs(self):
        with harness() as t:
            tasks.ship_after_commit.enqueue_sync(self.pk)
            t.drain()
        self.assertEqual(states(), ["shipped"])

    def test_a_failed_query_is_an_ordinary_failure(self):
        with harness() as t:
            job = tasks.duplicate.enqueue_sync(self.pk)
            with self.assertRaises(IntegrityError), self.assertLogs("queue_runtime"):
                t.drain()
            self.assertEqual(job.job_sync().state, "retryable")
            Order.objects.all().delete()
            t.advance(60)
            t.drain()
            self.assertEqual(job.job_sync().state, "completed")

    def test_views_enqueue(self):
        with harness() as t:
            for url in ("/order", "/order?regret", "/order-async"):
                self.client.get(url)
            self.assertEqual([job.kind for job in t.enqueued()], ["ship", "ship_async"])

    async def test_an_async_test(self):
        early = await tasks.ship.enqueue(self.pk)
        async with harness() as t:
            late = await tasks.ship_async.enqueue((await Order.objects.acreate()).pk)
            await t.drain()
            self.assertEqual([await early.result(), await late.result()], ["shipped"] * 2)

    def test_harnesses_do_not_nest(self):
        with harness(), self.assertRaisesMessage(ConfigurationError, "already"), harness():
            pass


class InATransaction(Common, TestCase):
    pass


class WithCommits(Common, TransactionTestCase):
    pass


class WithoutTheDatabase(SimpleTestCase):
    def test_it_is_refused(self):
        with self.assertRaisesMessage(AssertionError, "not allowed"), harness():
            pass
