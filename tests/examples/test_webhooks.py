from datetime import timedelta
from pathlib import Path

from tests.support.processes import output_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "webhooks.py"


async def test_each_customer_gets_its_events_in_order_and_throttled(runtime, processes):
    *posts, summary = (await output_of(await processes.python(EXAMPLE))).splitlines()

    def received(customer):
        return [post.partition(" event ")[2] for post in posts if post.startswith(customer)]

    assert received("acme") == [f"{number}: 200" for number in range(1, 6)]
    assert received("globex") == ["1: 200", "2: 503", "2: 200", "3: 200", "4: 400", "5: 200"]
    assert summary == "delivered 9 of 10"
    first, *_, last = await runtime.jobs.list(group="customer:acme")
    assert last.attempted_at - first.created_at >= timedelta(seconds=0.299)
