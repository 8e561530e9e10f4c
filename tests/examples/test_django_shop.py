"""The Django guide, followed from `startproject`, and the example that it ends in."""

import os
import re
import subprocess
from pathlib import Path

from tests.django.sites import DJANGO, entry_for
from tests.support.marks import long_on_postgres
from tests.support.servers import running, serving
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/django.md").read_text()
FILES = re.findall(r"(?ms)^```py\n# ([\w/.]+)(, at the end)?\n(.*?)^```", GUIDE)
ENV = {**os.environ, "DJANGO_SUPERUSER_PASSWORD": "correct horse", "PYTHONUNBUFFERED": "1"}


def as_guided(command):
    """The arguments for Python of a command that the guide must give."""
    assert f"\n{command}\n" in GUIDE
    program, *args = command.split()
    return {"python": [], "django-admin": ["-m", "django"]}[program] + args


def run(folder, command, *more):
    args = [DJANGO, *as_guided(command), *more]
    done = subprocess.run(args, cwd=folder, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def follow_the_guide(folder, database):
    run(folder, "django-admin startproject mysite .")
    run(folder, "python manage.py startapp shop")
    for name, at_the_end, code in FILES:
        with open(folder / name, "a" if at_the_end else "w") as file:
            file.write(code)
    with open(folder / "mysite/settings.py", "a") as file:
        file.write(f"DATABASES['default'] = {database!r}\n")
    run(folder, "python manage.py makemigrations shop")
    run(folder, "python manage.py migrate")
    run(folder, "python manage.py createsuperuser", "--no-input", "--username=ada", "--email=")


def sign_in(client):
    form = client.get("/admin/queue/", follow_redirects=True)
    fields = {"username": "ada", "password": ENV["DJANGO_SUPERUSER_PASSWORD"]}
    fields["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
    return client.post(form.url, data=fields, follow_redirects=True)


@long_on_postgres
async def test_the_guide_builds_a_shop_that_works(whole_db_url, tmp_path):
    (folder := tmp_path / "project").mkdir()
    follow_the_guide(folder, entry_for(whole_db_url))
    assert "Ran 2 tests" in run(folder, "python manage.py test", "--no-input")

    worker = as_guided("python manage.py queue worker")
    with (
        open(tmp_path / "mail.txt", "w") as mail,
        serving(
            "gunicorn --bind=fd://{fd} mysite.wsgi", python=DJANGO, cwd=folder, env=ENV
        ) as client,
        running(*worker, python=DJANGO, cwd=folder, env=ENV, stdout=mail),
    ):
        assert client.post("/orders/", data={"email": "ada@example.com"}).json() == {"id": 1}
        assert client.post("/orders/1/pack/", data={"parcel": "RM123"}).status_code == 202
        landed = sign_in(client)
        assert (landed.status_code, landed.url.path) == (200, "/admin/queue/")
        await eventually(lambda: client.get("/orders/1/").json()["state"] == "shipped")
        assert "delete_abandoned" in client.get("/admin/queue/schedules").text
    assert "Subject: Thank you" in (tmp_path / "mail.txt").read_text()


def test_the_example_is_what_the_guide_builds():
    example = ROOT / "examples/django_shop"
    assert len(FILES) == GUIDE.count("```py\n")
    for name, at_the_end, code in FILES:
        written = (example / name).read_text()
        assert code in written if at_the_end else code == written, name
    assert "Ran 2 tests" in run(example, "python manage.py test")
