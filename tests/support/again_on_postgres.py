"""The tests of the upper layers, which `make test` runs on SQLite alone.

`make test-long` runs them again on Postgres, and so do a bare `pytest` and `make surroundings`.
"""

_FOLDERS = "agents arguments celery cli dashboard examples observability processes sync"
_FILES = {
    "django": "commands in_django_tests servers",
    "jobs": "failure_policy",
    "properties": "odd_handlers",
    "streams": "emitting replacing",
    "worker": "deploys every_job_ends poison scope shutdown",
    "workflows": (
        "changed_facts check_replay concurrent_waits decisions divergence nested_timeouts one_way"
        " patched"
    ),
}
_PLACES = (
    *(f"tests/{folder}/" for folder in _FOLDERS.split()),
    *(f"tests/{to}/test_{name}.py" for to, names in _FILES.items() for name in names.split()),
)


def repeats_among(items):
    """Those on Postgres that have a twin on SQLite."""
    names = {item.nodeid for item in items}
    for item in items:
        test, _, case = item.nodeid.partition("[")
        has_twin = "postgres" in case and f"{test}[{case.replace('postgres', 'sqlite')}" in names
        if has_twin and test.startswith(_PLACES):
            yield item
