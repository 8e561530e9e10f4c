"""A worker that breaks a promise on purpose, as SABOTAGE says, for the checker to catch."""

import asyncio
import os

from queue_runtime.operations.lifecycle import settle, wake_ups
from queue_runtime.storage.effects import Subject
from tests.chaos import worker


def break_the_fence():
    """A success is written whoever holds the job now.

    Releases stay fenced: stale ones set each other off, and then no job need reach an outcome.
    """
    fence = "AND token = claim AND state = 'running'"
    assert fence in settle._COMPLETE
    settle._COMPLETE = settle._COMPLETE.replace(fence, "")


def drop_wakes():
    """A job that leaves its group does not pass the turn on."""
    complete = settle.complete

    def forgetful(*args):
        owed = wake_ups.Aftermath()
        completed = yield from wake_ups._collecting(complete(*args), owed)
        owed.take(Subject.GROUP)
        yield owed
        return completed

    settle.complete = forgetful


if __name__ == "__main__":
    {"fence": break_the_fence, "wake": drop_wakes}[os.environ["SABOTAGE"]]()
    asyncio.run(worker.main())
