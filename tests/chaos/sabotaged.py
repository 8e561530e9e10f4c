"""A worker that breaks a promise on purpose, as SABOTAGE says, for the checker to catch."""

import asyncio
import os

from queue_runtime.operations.groups import Group
from queue_runtime.operations.jobs import complete
from queue_runtime.storage.effects import NO_JOB
from tests.chaos import worker


def break_the_fence():
    """A success is written whoever holds the job now.

    Releases stay fenced: stale ones set each other off, and then no job need reach an outcome.
    """
    fence = "AND token = claim AND state = 'running'"
    assert fence in complete._COMPLETE
    complete._COMPLETE = complete._COMPLETE.replace(fence, "")


def drop_wakes():
    """A job that leaves its group does not pass the turn on."""
    wakes = Group.wakes
    Group.wakes = lambda self, changes: wakes(self, [c for c in changes if c[1] is not NO_JOB])


if __name__ == "__main__":
    {"fence": break_the_fence, "wake": drop_wakes}[os.environ["SABOTAGE"]]()
    asyncio.run(worker.main())
