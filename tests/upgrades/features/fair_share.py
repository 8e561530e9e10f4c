"""Fair share. The release would never give these jobs a turn, or would start them without one."""

from queue_runtime import Call
from tests.support.waiting import soon


async def use(runtime):
    tenants = ["big"] * 4 + ["small"]
    calls = [Call("echo", {"value": tenant}, fair_key=tenant, weight=2) for tenant in tenants]
    handles = await runtime.enqueue_many(calls)

    yield handles

    for handle, tenant in zip(handles, tenants, strict=True):
        assert await soon(handle.result()) == tenant
        job = await handle.job()
        assert (job.fair_key, job.weight, job.run_at) == (tenant, 2, job.created_at)
