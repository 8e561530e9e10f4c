"""Undo on the command line, and `replay`."""

import json

import pytest

from queue_runtime import Context, Runtime
from queue_runtime.testing import harness


async def order(ctx: Context) -> None:
    await ctx.using(undo=refund.call).step("charge", str, "payment")
    await ctx.wait("packed")


async def hasty(ctx: Context) -> None:
    await ctx.step("charge", str, "payment")


same, changed = Runtime(), Runtime()
same.task(order, context=True)
changed.task(hasty, name="order", context=True)
refund = same.task(lambda payment: None, name="refund")


@pytest.fixture
async def orders(db, cli):
    async with harness(same, db.url) as t:
        for _ in range(3):
            await cli("enqueue", "order", "--deadline", "1d")
        await t.advance(60)
        await t.drain()


async def test_a_cancel_undoes_unless_it_is_told_not_to(cli, orders):
    shown = await cli("jobs", "show", 1)
    assert "Step charge (has an undo)" in shown and "Its deadline is" in shown
    await cli("jobs", "cancel", 1)
    await cli("jobs", "cancel", 2, 3, "--no-undo")
    (undo,) = await cli.json("jobs", "list", "--kind", "refund")
    assert [undo] == await cli.json("jobs", "list", "--undo-of", 1)
    assert f"(undone by job {undo['id']})" in await cli("jobs", "show", 1)
    assert "has been undone" in await cli.error("jobs", "retry", 1)


async def test_a_delete_names_the_undos_that_it_would_skip(cli, orders):
    assert "it has steps to undo" in await cli.error("jobs", "delete", 1)
    done = await cli.run("jobs", "delete", 2, 3, "--yes")
    assert "Deleted 0 jobs" in done.stdout
    assert "Job 3 was left, because it has steps to undo" in done.stderr


async def test_replay_groups_the_flows_that_would_break_and_fails(cli, orders):
    assert "Checked 3 flows: 0 would break." in await cli("replay", f"{__name__}:same")
    done = await cli.run("replay", f"{__name__}:changed", status=1)
    assert "3 flows of order (1, 2, 3): waits in the wait 'packed'" in done.stdout
    assert "Looked at 0 of 3 jobs" in done.stderr
    done = await cli.run("replay", f"{__name__}:changed", "--json", "--query", "#2", status=1)
    (group,) = json.loads(done.stdout)["groups"]
    assert (group["problem"], group["ids"]) == ("gone", [2])
