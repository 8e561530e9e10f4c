"""A Django project that was written for Celery, before and after its switch."""

import shutil
import subprocess
from pathlib import Path

import pytest

from queue_runtime import Runtime
from tests.django.sites import DJANGO, entry_for
from tests.support.servers import running
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/celery_shop"
WORKER = ["manage.py", "queue", "worker", "--lease=1s", "--poll-interval=0.1s", "--pool-size=1"]

PLACE_ORDERS = """
from django.db import transaction
from django.test import Client
from queue_runtime import InvalidInput
from shop import tasks

try:
    with transaction.atomic():
        tasks.pack.delay("lamp", order_id=0).get(timeout=30)
except InvalidInput:
    pass  # nobody could run it before the commit, and now it is rolled back
order = {"email": "ada@example.com", "item": ["book", "pen"]}
print(Client(SERVER_NAME="localhost").post("/orders/", order).json()["task"])
"""

IN_A_HARNESS = """
from django.test import TestCase, override_settings
from queue_runtime.django.testing import harness
from shop import tasks
from shop.models import Order

@override_settings(PACKING_SECONDS=0)
class Drained(TestCase):
    def test_the_real_worker_runs_in_the_tests_transaction(self):
        with harness() as t:
            result = tasks.fulfil(Order.objects.create(email="ada@example.com"), ["lamp", "pen"])
            t.drain()
            self.assertEqual((result.get(), Order.objects.get().state), (1220, "shipped"))
"""


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "project", ignore=shutil.ignore_patterns("db.*"))


def manage(project, *args):
    command = [DJANGO, "manage.py", *args]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def configure(project, **settings):
    with open(project / "mysite/settings.py", "a") as file:
        file.writelines(f"{name} = {value!r}\n" for name, value in settings.items())


def test_its_tests_pass_on_celery_alone(project):
    for file in (project / "mysite").glob("*.py"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if "runtime" not in line))
    configure(project, CELERY_BROKER_URL="memory://", CELERY_RESULT_BACKEND="cache+memory://")
    assert "Ran 3 tests" in manage(project, "test")


def test_its_tests_pass_unchanged_beside_one_that_drains(project, whole_db_url):
    configure(project, DATABASES={"default": entry_for(whole_db_url)})
    (project / "shop/test_drained.py").write_text(IN_A_HARNESS)
    assert "Ran 4 tests" in manage(project, "test", "--no-input")


@pytest.mark.long
async def test_an_order_survives_the_killing_of_its_worker(project, whole_db_url, tmp_path):
    configure(project, DATABASES={"default": entry_for(whole_db_url)}, PACKING_SECONDS=600)
    manage(project, "migrate")
    task_id = manage(project, "shell", "-v0", "-c", PLACE_ORDERS).split()[0]

    async with Runtime(whole_db_url) as runtime:

        async def has(count, **filter):
            return await runtime.jobs.count(**filter) == count

        with running(*WORKER, cwd=project) as worker:
            await eventually(lambda: has(2, states=["running"]))
            worker.kill()
        configure(project, PACKING_SECONDS=0)
        with open(tmp_path / "mail", "w") as mail, running(*WORKER, cwd=project, stdout=mail):
            await eventually(lambda: has(4, states=["completed"]), 60)
        assert await has(4)
        (schedule,) = await runtime.schedules.list()
    assert (schedule.cron, schedule.tz) == ("30 2 1,2,3,4,5,6,7 * &1", "Europe/Berlin")
    assert (tmp_path / "mail").read_text().count("It weighs 420 g.") == 1
    status = f"from shop import views; print(views.task_status(None, {task_id!r}).text)"
    assert '{"state": "SUCCESS", "grams": 420}' in manage(project, "shell", "-c", status)
