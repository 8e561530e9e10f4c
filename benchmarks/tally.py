"""Which jobs have started, how often and when, in memory that all processes of a trial share.

Every job carries its number, and every contender's handler calls `tally.mark` with it. So the
observer follows a drain without putting load on the database.
"""

import asyncio
import mmap
import time

SLOTS = 1 << 20
SPARE = SLOTS - 1  # the number of jobs that are not part of the measurement


class Tally:
    def attach(self, path):
        self.path = path
        with open(path, "a+b") as file:
            file.truncate(SLOTS * 9)
            self.memory = mmap.mmap(file.fileno(), 0)
        self.runs = memoryview(self.memory)[:SLOTS]
        self.started = memoryview(self.memory)[SLOTS:].cast("d")

    def mark(self, number):
        self.started[number] = time.monotonic()
        self.runs[number] += 1

    async def wait(self, numbers):
        """Return once every job in the range has started."""
        missing = numbers.start
        while (missing := self.memory.find(b"\0", missing, numbers.stop)) >= 0:
            await asyncio.sleep(0.003)

    async def wait_for_any(self, count):
        while SLOTS - self.memory[:SLOTS].count(0) < count:
            await asyncio.sleep(0.05)

    def first_start(self, numbers):
        return min(self.started[numbers.start : numbers.stop])

    def check(self, numbers, runs=lambda number: 1):
        wrong = [number for number in numbers if self.runs[number] != runs(number)]
        if wrong:
            raise RuntimeError(
                f"{len(wrong)} jobs ran too often or too seldom:"
                f" job {wrong[0]} ran {self.runs[wrong[0]]} times, not {runs(wrong[0])}"
            )


tally = Tally()


def attach(path):
    """For a child process, which can be sent a function but not a method of `tally`."""
    tally.attach(path)
