"""Reading a stream as an application would."""

import asyncio

from tests.support.waiting import eventually, soon


async def items_of(handle, *type, **options):
    async def read():
        return [item async for item in handle.stream(*type, **options)]

    return await soon(read())


async def values_of(handle, *type, **options):
    """A reset would show as None."""
    return [item.value for item in await items_of(handle, *type, **options)]


def shown(items):
    """The values that are left once each reset has dropped its step's."""
    kept = []
    for item in items:
        kept = [one for one in kept if one.step != item.step] if item.reset else [*kept, item]
    return [item.value for item in kept]


class LiveReader:
    def __init__(self, handle, **options):
        self.items = []
        self._task = asyncio.create_task(self._read(handle, options))

    async def _read(self, handle, options):
        async for item in handle.stream(**options):
            self.items.append(item)

    async def sees(self, value):
        await eventually(lambda: self._task.done() or value in shown(self.items))

    async def to_the_end(self):
        await soon(self._task)
        return self.items
