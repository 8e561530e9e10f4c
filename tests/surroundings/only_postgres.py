"""A pytest plugin that leaves out the tests that never reach Postgres."""


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _uses_postgres(item)])
    items[:] = filter(_uses_postgres, items)


def _uses_postgres(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return "postgres" in item.fixturenames or params.get("db") == "postgres"
