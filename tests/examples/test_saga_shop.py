"""examples/saga_shop.py, killed and cancelled at every boundary, with a deploy in between."""

import itertools
import re
from pathlib import Path

import pytest

from queue_runtime import Call
from queue_runtime.testing import harness
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches, soon

SOURCE = (Path(__file__).parents[2] / "examples" / "saga_shop.py").read_text()
BEFORE_THE_DEPLOY = re.sub(r'    if await ctx.patched\("screening"\):\n.*\n', "", SOURCE)

# A flow hangs at the boundary in its metadata, until it is cancelled alive. Its undos may hang too.
WORKER = """
    import pathlib
    sys.path.insert(0, sys.argv[1])
    import shop

    def hanging(name, call):
        def hang(side, deal):
            job = current_job()
            party = party_of.get(deal)
            if job.headers.get("hang") == f"{side} {name} {party}" and sys.argv[2] == "first":
                os.write(1, b"hanging\\n")
                while not pathlib.Path(sys.argv[1], f"go on {job.id}").exists():
                    time.sleep(0.05)

        def wrapped(deal: str, *more) -> str | None:
            if more:
                party_of[deal] = more[0]
            hang("before", deal)
            result = call(deal, *more)
            hang("after", deal)
            return result

        return wrapped

    party_of = {}
    for name in ("open_deal", "settle", "void"):
        setattr(shop, name, hanging(name, getattr(shop, name)))
    shop.print = lambda *_: None
    asyncio.run(shop.runtime.work(lease=2, poll_interval=0.1))
"""


def boundaries(names, parties):
    return list(map(" ".join, itertools.product(("before", "after"), names, parties)))


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_BOOKS", str(tmp_path / "books.db"))
    module = {"__name__": "shop"}
    exec(compile(SOURCE, "shop.py", "exec"), module)
    return module


async def test_the_money_is_right_whatever_is_cut_short(db, runtime, processes, tmp_path, shop):
    parties, steps = ("warehouse", "bank", "courier"), ("open_deal", "settle")
    fates = ("killed", "cancelled", "killed and cancelled")
    cases = [
        *itertools.product(["fulfil"], boundaries(steps, parties), fates),
        *itertools.product(["subscription"], boundaries(steps, ["bank"]), fates),
        *itertools.product(["fulfil"], boundaries(["void"], parties[:2]), ["killed undoing"]),
    ]
    assert BEFORE_THE_DEPLOY != SOURCE
    (tmp_path / "shop.py").write_text(BEFORE_THE_DEPLOY)
    first, flows = await processes.script(WORKER, tmp_path, "first"), []
    for number, (kind, boundary, fate) in enumerate(cases):
        args = {"order" if kind == "fulfil" else "user": number}
        flows.append(await runtime.enqueue(Call(kind, args, headers={"hang": boundary})))
        if kind == "fulfil" and fate != "killed undoing":
            await flows[-1].signal("packed")
    for flow, (*_, fate) in zip(flows, cases, strict=True):
        if fate == "killed undoing":
            await eventually(lambda flow=flow: runtime.jobs.count(ids=[flow.id], waits=["signal"]))
            await flow.cancel()
    for _ in cases:
        assert await line_from(first) == "hanging"

    cancelled = [flow for flow, (*_, fate) in zip(flows, cases, strict=True) if fate == "cancelled"]
    for flow in cancelled:
        await flow.cancel()
        (tmp_path / f"go on {flow.id}").touch()
    for flow in cancelled:
        await reaches(flow, "cancelled")
    first.kill()
    await soon(first.wait())
    for flow, (*_, fate) in zip(flows, cases, strict=True):
        if fate == "killed and cancelled":
            await flow.cancel()

    async with shop["runtime"].open(db.url) as deployed:
        reports = await deployed.jobs.check_replay()
    assert reports and all(report.ok for report in reports), reports
    (tmp_path / "shop.py").write_text(SOURCE)
    await processes.script(WORKER, tmp_path, "second")

    async def only_subscribers_are_left():
        counts = (await runtime.jobs.counts(final=False))["default"]
        subscribers = await runtime.jobs.count(kinds=["subscription"], waits=["signal"])
        return sum(counts.values()) == subscribers == len(boundaries(steps, ["bank"]))

    await eventually(only_subscribers_are_left)

    expected = {}
    for number, (flow, (kind, boundary, fate)) in enumerate(zip(flows, cases, strict=True)):
        job = await flow.job()
        if fate != "killed":
            assert job.state == "cancelled", (boundary, fate)
        elif kind == "subscription":
            assert (job.state, job.args["months_paid"]) == ("pending", 1)
            expected["bank", f"user {number}"] = 900
        else:
            was_screened = "screen" in [step.name for step in await runtime.jobs.steps(flow.id)]
            was_early = "warehouse" in boundary or boundary.endswith("open_deal bank")
            assert (job.state, was_screened) == ("completed", was_early), boundary
            expected |= {(p, f"order {number}"): 2500 if p == "bank" else 1 for p in parties}
    assert shop["totals"]() == expected


async def test_an_order_that_is_never_packed_is_refunded_and_a_subscriber_pays_monthly(db, shop):
    async with harness(shop["runtime"], db.url) as t:
        for command in ("order", "subscribe"):
            await shop["main"](command, "7")
        for _ in range(2):
            await t.drain()
            await t.advance(shop["MONTH"])
        await t.drain()
        await shop["main"]("unsubscribe", "7")
        await t.drain()
        assert (shop["totals"](), await t.enqueued()) == ({("bank", "user 7"): 2700}, [])
