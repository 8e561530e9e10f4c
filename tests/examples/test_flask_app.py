"""examples/flask_app.py under gunicorn, with a worker beside it."""

import os
from pathlib import Path

from queue_runtime import Runtime
from tests.support.fork_server import WEB
from tests.support.servers import running, serving
from tests.support.waiting import eventually


async def test_a_job_commits_with_its_order_and_runs_in_the_apps_context(whole_db_url, tmp_path):
    root = str(Path(__file__).parents[2])
    url = whole_db_url.replace("postgresql://", "postgresql+psycopg://")
    env = {**os.environ, "DATABASE_URL": url, "PYTHONPATH": root}
    where = {"python": WEB, "cwd": tmp_path, "env": env}
    with serving("gunicorn --bind=fd://{fd} examples.flask_app:app", **where) as client:
        assert client.post("/orders", json={"email": "nobody"}).status_code == 400
        id = client.post("/orders", json={"email": "ada@example.com"}).json()["id"]
        with running("-m", "queue_runtime", "worker", "examples.flask_app", **where):
            receipt = await eventually(lambda: client.get(f"/orders/{id}").json()["receipt"])
    assert receipt == "From shop@example.com to ada@example.com"
    jobs = await Runtime(whole_db_url).jobs.list()
    assert [(job.state, job.args) for job in jobs] == [("completed", {"order_id": id})]
