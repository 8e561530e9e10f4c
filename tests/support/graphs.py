"""A task for building graphs of named jobs."""

from queue_runtime import Context, Discard


class Graph:
    """Its calls give their dependencies' states, or are discarded while they are `broken`."""

    def __init__(self, runtime, **options):
        self.runtime, self.ran, self.seen, self.broken = runtime, [], {}, set()
        self.task = runtime.task(self._node, **{"name": "node", "context": True, **options})

    async def _node(self, ctx: Context, name: str) -> list[str]:
        self.ran.append(name)
        if name in self.broken:
            raise Discard(f"{name} is broken")
        self.seen[name] = [dependency.state for dependency in await ctx.dependencies()]
        return self.seen[name]

    def __call__(self, name, *after, **options):
        return self.task.using(after=after, **options).call(name)

    def add(self, name, *after, **options):
        return self.runtime.enqueue(self(name, *after, **options))

    async def states(self):
        return {job.args["name"]: job.state for job in await self.runtime.jobs.list()}
