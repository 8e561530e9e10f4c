"""Filters, searches, cursors and files of jobs, as far as the database."""

import asyncio
import base64
from urllib.parse import quote

import httpx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime import Call, Filter, InvalidInput
from queue_runtime.cli import main
from queue_runtime.dashboard import create_app
from tests.fuzz.caps import capped, value_or
from tests.fuzz.inputs import SCALARS, TEXT, VALUES, edited

FEWER = settings(max_examples=settings().max_examples // 4)
"""For what takes tens of milliseconds."""

CURSORS = edited('["-id",2,2]', '["run_at",1767225600000000,1]').map(
    lambda text: base64.urlsafe_b64encode(text.encode(errors="replace")).decode()
)
QUERIES = edited(
    "states=available&kinds=mail&priorities=1&ids=2&limit=5&sort=-run_at&after=WyItaWQiLDIsMl0=",
    'search=4711 "a b" order.id=4711&args={"order":{"id":4711}}&metadata={"a":[1]}',
    "created_after=2030-01-31T09:00:00Z&tags_all=a&group=g&parent_id=1&error=ValueError",
    longest=5000,
)
LINES = edited('{"to": "a", "n": [1, 2.5, {"m": null}]}\r\n\n{"to": "\\u00e9"}\n')


@pytest.fixture
def filled(db):
    with db.runtime().open_sync() as runtime:
        call = Call("mail", {"order": {"id": 4711, "items": ["\u03a3"]}}, metadata={"a": [1]})
        runtime.enqueue_many_sync([call] * 3)
        yield runtime


@given(name=st.sampled_from(sorted(Filter.__annotations__)), value=VALUES)
def test_filters(filled, name, value):
    with value_or(InvalidInput):
        assert len(filled.jobs.list_sync(**{name: value})) <= 3


@given(search=TEXT, args=st.dictionaries(TEXT, VALUES, max_size=1))
def test_searches(filled, search, args):
    with value_or(InvalidInput):
        assert filled.jobs.count_sync(search=search, args=args) in (0, 3)


@given(st.sampled_from(("delay", "run_at", "expires", "timeout")), VALUES)
def test_durations_and_times(option, value):
    with value_or(InvalidInput):
        Call("kind", **{option: value})


@given(after=CURSORS | SCALARS, sort=st.sampled_from(("-id", "run_at")) | SCALARS)
def test_cursors(filled, after, sort):
    with value_or(InvalidInput):
        assert len(filled.jobs.list_sync(after=after, sort=sort)) <= 3


def test_the_dashboards_queries(filled):
    app = httpx.ASGITransport(create_app(filled, allow_anyone=True))
    client = httpx.AsyncClient(transport=app, base_url="http://test")

    @FEWER
    @given(st.sampled_from(("/jobs", "/api/jobs")), QUERIES)
    def check(path, query):
        url = f"{path}?{quote(query, safe='&=%', errors='surrogateescape')[:60_000]}"
        with capped():
            assert runner.run(client.get(url)).status_code in (200, 303, 400)

    with asyncio.Runner() as runner:
        check()


@FEWER
@given(text=LINES, encoding=st.sampled_from(("utf-8", "utf-8-sig", "utf-16", "utf-32-be")))
def test_json_lines_are_stored_whole_or_refused_by_line(sqlite, text, encoding):
    before = sqlite.runtime().jobs.count_sync()
    with capped():
        result = CliRunner().invoke(
            main,
            ["enqueue", "mail", "--file", "-", "--url", sqlite.url],
            input=text.encode(encoding, "surrogatepass"),
            catch_exceptions=False,
        )
    stored = sqlite.runtime().jobs.count_sync() - before
    if result.exit_code:
        assert (stored, result.stderr[:12]) == (0, "Error: line ")
    else:
        assert result.stdout.startswith(f"Enqueued {stored:,} job")
