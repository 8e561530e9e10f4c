from pathlib import Path

from tests.support.processes import output_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "report.py"


async def test_the_report_combines_its_parts_and_names_the_one_that_failed(runtime, processes):
    assert (await output_of(await processes.python(EXAMPLE))).splitlines() == [
        "north   200.50",
        "south    42.25",
        "east  left out: its books are not closed",
        "west    325.00",
        "total   567.75",
    ]
    (report,) = await runtime.jobs.list(kinds=["report"])
    assert await runtime.jobs.count(parent_id=report.id) == 4
