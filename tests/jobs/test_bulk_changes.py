"""A bulk change takes no job that its caller did not mean."""

import pytest

from queue_runtime import Call, Constant, Filter, InvalidInput, State

SAYS_NOTHING = [
    *({name: None} for name in Filter.__annotations__),
    *({"args": {}}, {"metadata": {}}, {"search": ""}, {"search": []}, {"search": [""]}),
]


@pytest.fixture
async def jobs(t):
    """The id of a job in each state that a retry could change."""

    @t.runtime.task(backoff=Constant(600))
    async def charge(fails: bool = False) -> None:
        assert not fails

    handles = {
        "completed": await charge.enqueue(),
        "scheduled": await charge.using(delay=30 * 86400).enqueue(),
        "cancelled": await charge.using(delay=1).enqueue(),
        "retryable": await charge.enqueue(True),
        "discarded": await charge.using(max_attempts=1).enqueue(True),
    }
    await handles["cancelled"].cancel()
    await t.drain(raise_errors=False)
    return {state: handle.id for state, handle in handles.items()}


async def retried(t, jobs):
    ids = await t.runtime.jobs.ids(states=["available"])
    return {state for state, id in jobs.items() if id in ids}


async def test_a_bulk_retry_takes_only_failures(t, jobs):
    assert await t.runtime.jobs.retry_many(kinds=["charge"]) == 2
    assert await retried(t, jobs) == {"retryable", "discarded"}


async def test_states_or_ids_let_a_bulk_retry_take_others(t, jobs):
    await t.runtime.jobs.retry_many(kinds=["charge"], states=["completed"])
    await t.runtime.jobs.retry_many(ids=[jobs["scheduled"], jobs["cancelled"]])
    assert await retried(t, jobs) == {"completed", "scheduled", "cancelled"}


async def test_a_condition_that_says_nothing_is_refused_in_every_change(t, jobs):
    api = t.runtime.jobs
    before = await api.list()

    def signal_many(**filter):
        return api.signal_many("go", **filter)

    for change in (api.cancel_many, api.retry_many, api.delete_many, signal_many):
        for condition in SAYS_NOTHING:
            with pytest.raises(InvalidInput, match=f"{min(condition)}=.* matches every job"):
                await change(**{"kinds": ["charge"], "queues": ["default"]} | condition)
        with pytest.raises(InvalidInput, match="needs a filter"):
            await change()
    assert await api.list() == before
    assert [await api.count(**condition) for condition in SAYS_NOTHING] == [5] * len(SAYS_NOTHING)


async def test_a_condition_may_be_an_iterator(runtime):
    await runtime.enqueue_many([Call("a"), Call("b")])
    assert await runtime.jobs.delete_many(kinds=iter("a"), states=iter(State)) == 1


async def test_none_does_not_widen_the_ids_that_a_change_is_given(runtime):
    await runtime.enqueue(Call("export"))
    with pytest.raises(InvalidInput, match="fair_key=None matches every job"):
        await runtime.jobs.ids(kinds=["export"], fair_key=None)
