import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st


@pytest.fixture
async def examples():
    """`await examples(check, settings, *strategies)` tries an async check on this test's loop.

    Hypothesis waits in a thread, so one open runtime and one worker serve every example.
    """
    loop = asyncio.get_running_loop()

    async def examples(check, settings, *strategies):
        @settings
        @given(st.tuples(*strategies))
        def example(values):
            asyncio.run_coroutine_threadsafe(check(*values), loop).result()

        await asyncio.to_thread(example)

    return examples
