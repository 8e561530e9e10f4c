"""Limits that this code changes while a worker of the release applies them."""

from queue_runtime import Call
from tests.support.waiting import eventually, soon

PREPAID = """
    from queue_runtime import RateLimit

    @runtime.task(limits=[RateLimit("credits", 0, by="user")])
    async def render(user: str) -> None: ...
"""


async def test_the_released_worker_keeps_a_balance_through_changes_by_this_code(db, old):
    await old.run(PREPAID)
    await old.start_worker()
    await old.run("await runtime.limits.add_tokens('credits', 100, 'ada')")
    async with db.runtime() as new:

        async def is_reconciled():
            return not db.sql("SELECT * FROM queue_runtime_nudges")

        for change in (
            lambda: new.limits.override("credits", 0),
            lambda: new.limits.override("credits"),
            lambda: new.limits.reset("credits"),
            lambda: new.limits.override("credits", burst=5, key="ada"),
            lambda: new.limits.hold("credits", 60, "bob"),
        ):
            await change()
            await eventually(is_reconciled)
        await soon((await new.enqueue(Call("render", {"user": "ada"}))).result())
        assert {key.key: key.added for key in await new.limits.keys("credits")}["ada"] == 99
