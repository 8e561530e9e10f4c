"""The project's own tests, in project/cases/, under Django's runner and under pytest-django."""

import re

from tests.support.marks import long_on_postgres

CASES = ["cases.harness", "cases.dashboard", "cases.tasks_framework"]
TABLES = "print(connection.introspection.table_names())"


@long_on_postgres
def test_djangos_runner(site):
    output = site.manage("test", "--no-input", *CASES)
    assert int(re.search(r"Ran (\d+) tests", output)[1]) > 40
    assert site.script(TABLES) == "[]\n"


def test_a_test_with_no_database_cannot_reach_the_real_one(sqlite_site, sqlite):
    assert "Ran 2 tests" in sqlite_site.manage("test", "cases.no_database")
    assert not sqlite.path.exists()


def test_pytest_django_even_without_migrations(site, tmp_path):
    (tmp_path / "pytest.ini").touch()
    options = ["-c", tmp_path / "pytest.ini", "--confcutdir=.", "-p", "no:cacheprovider"]
    output = site.python("-m", "pytest", *options, "--no-migrations", "cases/with_pytest.py")
    assert "5 passed" in output
