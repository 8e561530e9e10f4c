"""For each number on its input, a process migrates and is killed before that statement.

Reads are not counted. It prints whether the process was killed, or ran out of statements.
"""

import asyncio
import itertools
import os
import signal
import sys

from queue_runtime import Runtime
from queue_runtime.driver import Dialect


def migrate(fatal):
    render, counter = Dialect.render, itertools.count()

    def render_or_die(dialect, sql, *args):
        if not sql.lstrip().startswith(("SELECT", "SET")) and next(counter) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return render(dialect, sql, *args)

    Dialect.render = render_or_die
    asyncio.run(Runtime().database.migrate())


if __name__ == "__main__":
    assert Runtime().database.url  # this imports the driver once, and not in every child
    for line in sys.stdin:
        if not (child := os.fork()):
            migrate(int(line))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print({0: "finished", -signal.SIGKILL: "killed"}.get(status, "failed"), flush=True)
