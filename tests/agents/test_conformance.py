"""pydantic-ai's own suite for durable engines, on both databases."""

import os

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from queue_runtime import Context, StepState
from queue_runtime.pydantic_ai import Durability


class Engine:
    """A recovery is a retry of the job, which replays its steps."""

    name = "queue-runtime"

    def __init__(self, t):
        self._t = t
        self._jobs = t.runtime.jobs

        @t.runtime.task(context=True, max_attempts=1)
        async def run_agent(ctx: Context, prompt: str) -> None:
            try:
                self._output = (await self._agent.run(prompt)).output
            except Exception as error:
                self._output = error

        self._task = run_agent

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self._agent = agent
        return await self._drained((await self._task.enqueue(prompt)).id)

    async def recover(self, run, *, after=None):
        cut = {} if after is None else {"from_step": run.units[after]}
        await self._jobs.retry(int(run.id), **cut)
        return await self._drained(int(run.id))

    async def _drained(self, id):
        self._output = None
        await self._t.drain()
        assert (await self._jobs.get(id)).state == "completed", await self._jobs.explain(id)
        steps = await self._jobs.steps(id)
        units = [step.name for step in steps if step.state == StepState.COMPLETED]
        return EngineRun(str(id), self._output, units, failed=[s.name for s in steps if s.error])


class TestQueueRuntime(DurableEngineSuite):
    @pytest.fixture
    def engine(self, t, monkeypatch):
        if os.environ.get("QUEUE_RUNTIME_TEST_STRICT"):  # a case that lacks a library then fails
            monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(t)


# The suite is marked for anyio's plugin, and the fixtures here run on pytest-asyncio's loop.
DurableEngineSuite.pytestmark = []
