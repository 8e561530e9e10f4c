import asyncio
import random
from contextlib import closing

import pytest

from queue_runtime import InvalidInput
from tests.support.waiting import eventually


async def test_a_final_value_stays_until_it_is_deleted(runtime):
    entries = runtime.entries
    await entries.put("a", "first", keep=None)
    await asyncio.gather(*(entries.put("a", n, keep=None, final=n == "2") for n in "123"))
    await entries.put("a", "late", keep=None)
    assert await entries.get(["a", "b"]) == {"a": "2"}
    await entries.delete(["a"])
    assert await entries.get(["a"]) == {}


async def test_each_member_is_counted_once_whoever_adds_it(db, runtime):
    adds = [(name, str(n)) for name in "ab" for n in range(40)]
    random.Random(1).shuffle(adds)
    async with db.runtime() as other:
        for expected in ([*range(1, 41)] * 2, [40] * 80):
            value = str(expected[0])
            adding = (
                (runtime, other)[int(member) % 2].entries.add(name, member, value, keep=60)
                for name, member in adds
            )
            assert sorted(await asyncio.gather(*adding)) == sorted(expected)
    assert await runtime.entries.get(["a"]) == {"a": "40"}
    assert await runtime.entries.members("b") == {str(n): "40" for n in range(40)}


async def test_the_leader_deletes_an_entry_after_its_keep(db, t):
    await t.runtime.entries.put("brief", "", keep=60)
    await t.runtime.entries.put("lasting", "", keep=None)
    await t.runtime.entries.add("set", "member", "", keep=60)
    await t.advance(61)
    async with t.runtime.worker(poll_interval=0.01):
        await eventually(lambda: len(db.sql("SELECT name FROM queue_runtime_entries")) == 1)
    assert await t.runtime.entries.get(["lasting"]) == {"lasting": ""}
    assert await t.runtime.entries.members("set") == {}


async def test_a_write_joins_a_transaction_and_bad_text_is_refused(db, runtime):
    with closing(db.connect()) as connection:
        await asyncio.to_thread(runtime.entries.put_sync, "a", "", keep=None, tx=connection)
    for bad in ("\0", "\ud800", b""):
        with pytest.raises(InvalidInput, match="an entry's value"):
            await runtime.entries.put("a", bad, keep=None)
    assert await runtime.entries.get(["a"]) == {}
