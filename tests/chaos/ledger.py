"""What each process saw, in files that the queue knows nothing about."""

import json
import os
import time


class Ledger:
    """Each entry is one unbuffered append, so it survives a SIGKILL of its writer."""

    def __init__(self, folder, pid=None):
        """A worker's child process writes under the worker's `pid`."""
        path = f"{folder}/{pid or os.getpid()}.ledger"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, event, *details):
        os.write(self._file, f"{json.dumps([event, time.time(), *details])}\n".encode())


def entries(folder):
    """Every entry as (pid, event, time, details), in each process's own order."""
    for path in folder.glob("*.ledger"):
        for line in path.read_text().split("\n")[:-1]:
            event, at, *details = json.loads(line)
            yield int(path.stem), event, at, details


def last_health(folder, pid):
    """The faults that a worker last reported."""
    text = (folder / f"{pid}.ledger").read_text()
    return json.loads(text[text.rindex('["health"') :].partition("\n")[0])[2]
