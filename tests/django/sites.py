"""Running the project's commands. Django can be set up once in a process, so each has its own."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from tests.support.fork_server import PYTHON, ForkingPython

PROJECT = Path(__file__).parent / "project"
DJANGO = ForkingPython(
    *PYTHON.modules,
    "django.contrib.admin",
    "django.core.management.commands.migrate",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.test",
    "jinja2",
    "starlette.applications",
)


def entry_for(url):
    """An entry of DATABASES."""
    if url.startswith("sqlite"):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
    parts = conninfo_to_dict(url)
    address = {key.upper(): parts.get(key, "") for key in ("user", "password", "host", "port")}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], **address}


class Site:
    def __init__(self, entry, **settings):
        self.entry = entry
        self.settings = {"DATABASES": {"default": entry}, **settings}

    @property
    def env(self):
        settings = json.dumps(self.settings)
        paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
        given = {"SHOP_SETTINGS": settings, "DJANGO_SETTINGS_MODULE": "settings"}
        return {**os.environ, **given, "PYTHONPATH": paths, "COLUMNS": "200"}

    def python(self, *args, fails=False, timeout=100):
        """All that it printed."""
        done = subprocess.run(
            [DJANGO, *map(str, args)],
            env=self.env,
            cwd=PROJECT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
        assert bool(done.returncode) == fails, done.stdout
        return done.stdout

    def manage(self, *args, **options):
        return self.python("manage.py", *args, **options)

    def script(self, source, **options):
        """Run source once Django is set up, with `manage` for `call_command`."""
        return self.python("-c", _PRELUDE + textwrap.dedent(source), **options)


_PRELUDE = """
import django
django.setup()
from django.core.management import call_command as manage
from django.db import connection, transaction
from queue_runtime.django import runtime
from shop import tasks
from shop.models import Order
"""
