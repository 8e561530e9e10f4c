"""Finding and counting jobs."""

from datetime import datetime, timedelta

import pytest

from queue_runtime import Call, Discard, InvalidInput, JobNotFound, State

AWKWARD = "50%_'\"\\\n:x{y}"


@pytest.fixture
async def start(t):
    """When `a` was created. `b` follows after 10 s, and `c` and its child `d` after 20 s."""

    @t.runtime.task
    async def a() -> None: ...

    start = t.now
    await a.using(tags=["red", "big"], metadata={"n": 1, "o": {"x": 1, "y": 2}}).enqueue()
    await t.drain()
    await t.advance(10)
    await t.runtime.enqueue(
        Call("b", queue="q", priority=2, delay=100, tags=["Red", AWKWARD], metadata={"n": 10})
    )
    await t.advance(10)
    parent = Call("c", group=AWKWARD, tags=["red"], metadata={"n": None, AWKWARD: AWKWARD})
    await t.runtime.enqueue(parent.with_children(Call("d", metadata={"o": {"n": 1}})))
    return start


async def test_filters_are_exact_and_combine_with_and(t, start):
    jobs = t.runtime.jobs
    a, _, c, _ = await jobs.list()
    ten = start + timedelta(seconds=10)
    for filter, kinds in (
        ({"kinds": None}, "abcd"),
        ({"ids": [a.id, c.id, 2**62]}, "ac"),
        ({"states": ["completed", State.SCHEDULED]}, "ab"),
        ({"states": ["pending"]}, "c"),
        ({"kinds": ["b", "d", AWKWARD]}, "bd"),
        ({"queues": ["q"]}, "b"),
        ({"priorities": [0]}, "acd"),
        ({"group": AWKWARD}, "c"),
        ({"parent_id": c.id}, "d"),
        ({"tags_all": ["red"]}, "ac"),
        ({"tags_all": ["big", "red"]}, "a"),
        ({"tags_any": ["big", AWKWARD]}, "ab"),
        ({"tags_any": ["re", "%", "r_d"]}, ""),
        ({"tags_any": ["big", "Red"], "queues": ["default"]}, "a"),
        ({"metadata": {"n": 1}}, "a"),
        ({"metadata": {"n": "1"}}, ""),
        ({"metadata": {"n": None, AWKWARD: AWKWARD}}, "c"),
        ({"metadata": {"o": {"y": 2, "x": 1}}}, "a"),
        ({"metadata": {"o": {"x": 1}}}, ""),
        ({"created_after": ten}, "bcd"),
        ({"created_before": ten}, "a"),
        ({"run_after": start + timedelta(seconds=21)}, "b"),
        ({"attempted_before": ten}, "a"),
        ({"finalized_after": start, "finalized_before": ten}, "a"),
        *(({name: []}, "") for name in ("ids", "states", "kinds", "queues", "priorities")),
        *(({name: []}, "") for name in ("tags_all", "tags_any")),
    ):
        assert "".join(job.kind for job in await jobs.list(**filter)) == kinds, filter
        assert await jobs.count(**filter) == len(kinds), filter


async def test_every_sort_pages_through_each_job_once_in_both_directions(t, start):
    await t.runtime.enqueue_many(Call("e", priority=n % 3 - 1, delay=n % 2) for n in range(7))
    jobs = await t.runtime.jobs.list()
    for column in ("id", "priority", "created_at", "run_at", "attempted_at", "finalized_at"):
        values = {job.id: getattr(job, column) for job in jobs}
        ascending = sorted(values, key=lambda id: (values[id] is not None, values[id] or 0, id))
        for sort, expected in ((column, ascending), (f"-{column}", ascending[::-1])):
            pages = [await t.runtime.jobs.list(sort=sort, limit=3)]
            while cursor := pages[-1].cursor:
                pages.append(await t.runtime.jobs.list(sort=sort, limit=3, after=cursor))
            assert [job.id for page in pages for job in page] == expected, sort


async def test_a_cursor_outlives_its_job_and_a_full_last_page_has_none(runtime):
    await runtime.enqueue_many(map(Call, "abcd"))
    first = await runtime.jobs.list(limit=2)
    await runtime.jobs.delete_many(kinds=["a", "b"])
    second = await runtime.jobs.list(limit=2, after=first.cursor)
    assert ([job.kind for job in second], second.cursor) == (["c", "d"], None)
    with pytest.raises(InvalidInput, match="sorted by 'id', not '-id'"):
        await runtime.jobs.list(sort="-id", after=first.cursor)


async def test_a_filter_on_a_small_index_pages_like_any_other(runtime):
    ids = [handle.id for handle in await runtime.enqueue_many([Call("k", delay=60)] * 3)]
    for sort, expected in (("id", ids), ("-id", ids[::-1])):
        first = await runtime.jobs.list(states=["scheduled"], sort=sort, limit=2)
        rest = await runtime.jobs.list(states=["scheduled"], sort=sort, after=first.cursor)
        assert [job.id for job in first + rest] == expected


async def test_counts_by_queue_and_state(t, start):
    none = dict.fromkeys(State, 0)
    assert await t.runtime.jobs.counts() == {
        "default": none | {"completed": 1, "pending": 1, "available": 1},
        "q": none | {"scheduled": 1},
    }
    live = await t.runtime.jobs.counts(final=False)
    assert "completed" not in live["default"]
    assert await t.runtime.jobs.waiting() == {
        ("default", "c"): 1,
        ("default", "d"): 1,
        ("q", "b"): 1,
    }


async def test_failures_are_grouped_by_kind_and_first_line(t):
    @t.runtime.task
    async def work(message: str) -> None:
        raise Discard(message)

    handles = await t.runtime.enqueue_many(map(work.call, ["rare", "often\n1", "often\n2"]))
    await t.drain()
    often, rare = await t.runtime.jobs.failures()
    assert (often.kind, often.count, often.latest_id, rare.count) == ("work", 2, handles[2].id, 1)
    assert [job.id for job in await t.runtime.jobs.list(error=rare.error)] == [handles[0].id]


async def test_a_bad_search_is_refused_with_its_cause(runtime):
    for given, message in (
        ({"kind": ["a"]}, "unknown filter 'kind'; did you mean 'kinds'"),
        ({"kinds": "a"}, "kinds must be a list"),
        ({"ids": b"12"}, "ids must be a list"),
        ({"ids": ["one"]}, "id must be a whole number"),
        ({"ids": [2**63]}, "id must be a whole number"),
        ({"states": ["done') OR ('1"]}, "unknown state"),
        ({"queues": ["a\0"]}, "NUL"),
        ({"metadata": ["a"]}, "a mapping"),
        ({"tags_any": map(str, range(101))}, "at most 100"),
        ({"created_after": datetime.fromisoformat("2026-01-01")}, "naive"),
        ({"sort": "kind; --"}, "unknown sort"),
        ({"sort": None}, "unknown sort"),
        ({"limit": 0}, "limit must be"),
        ({"after": "nonsense"}, "cursor of an earlier page"),
        ({"after": 5}, "cursor of an earlier page"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await runtime.jobs.list(**given)


async def test_every_call_on_an_unknown_id_raises_job_not_found(runtime):
    reads = ("get", "explain", "tree")
    for action in (*reads, "cancel", "retry", "clone", "update", "delete", "pause", "resume"):
        with pytest.raises(JobNotFound, match="job 404 does not exist"):
            await getattr(runtime.jobs, action)(404)
