"""The manual's recipe, with the real SDK and a transport that keeps events in memory."""

import json
import re
from pathlib import Path

import pytest

from tests.support.processes import output_of

PAGE = (Path(__file__).parents[2] / "docs" / "sentry.md").read_text()
(RECIPE,) = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)

# The manual's own test runs it with these, which import every framework that is installed.
NO_FRAMEWORKS = """
import functools, sentry_sdk
sentry_sdk.init = functools.partial(sentry_sdk.init, auto_enabling_integrations=False)
"""
PROGRAM = """
import json, logging
from sentry_sdk.integrations.logging import LoggingIntegration

events = []

class InMemory(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        events.extend(filter(None, [envelope.get_event()]))

sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=InMemory,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
)

@runtime.task(max_attempts=1)
def fails(n: int) -> None:
    sentry_sdk.add_breadcrumb(category="shop", message=f"crumb {n}")
    time.sleep(0.01)
    raise KeyError(n)

@runtime.task(timeout=0.01, max_attempts=1)
async def hangs() -> None:
    await asyncio.Future()

@runtime.task
async def puts_off(snooze: bool) -> None:
    raise Snooze(60) if snooze else Retry(60)

@runtime.task
async def succeeds() -> None: ...

@runtime.task(context=True)
async def suspends(ctx: Context) -> None:
    await ctx.gather("children", [succeeds.call()])

@runtime.batch(max_attempts=1)
async def halves(items: list[int]) -> list:
    return [ValueError(item) if item % 2 else item // 2 for item in items]

runtime.enqueue_many_sync([fails.call(1), fails.call(2), hangs.call(), *map(halves.call, [2, 3])])
Runtime().enqueue_sync(Call("fails", {"n": "six"}))
runtime.enqueue_many_sync([puts_off.call(True), puts_off.call(False), suspends.call()])
runtime.work_sync(until_idle=True)
say(json.dumps(events, default=str))
"""


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_failure_is_one_event_with_its_own_job_and_nothing_else_is(processes):
    process = await processes.script(NO_FRAMEWORKS + RECIPE + PROGRAM, SENTRY_DSN="")
    events = json.loads(await output_of(process))
    assert sorted(
        (
            event["contexts"]["job"]["id"],
            event["tags"]["job.kind"],
            event["exception"]["values"][-1]["type"],
            [c["message"] for c in event["breadcrumbs"]["values"] if c["category"] == "shop"],
        )
        for event in events
    ) == [
        (1, "fails", "KeyError", ["crumb 1"]),
        (2, "fails", "KeyError", ["crumb 2"]),
        (3, "hangs", "TimeoutError", []),
        (5, "halves", "ValueError", []),
        (6, "fails", "Discard", []),
    ]
