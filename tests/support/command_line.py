"""The real command line, in a process of its own."""

import os
import subprocess

from tests.support.fork_server import PYTHON
from tests.support.waiting import PATIENCE


def command_line(url, *args, cwd=None):
    return subprocess.run(
        [PYTHON, "-m", "queue_runtime", *args],
        env={**os.environ, "QUEUE_RUNTIME_URL": url},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
