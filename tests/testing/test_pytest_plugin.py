"""The fixtures, in a project of a user's own."""

import os
import subprocess
import sys

SHOP = """
from queue_runtime import Context, Depends, Runtime

runtime = Runtime("postgresql://127.0.0.1:1/production")

def rate():
    return 1

@runtime.task(context=True)
def price(ctx: Context, amount: int, rate=Depends(rate)) -> int:
    return amount * rate + (ctx.deps or 0)
"""

TESTS = """
import sys
import pytest

def test_it_costs_nothing_until_it_is_used():
    assert "queue_runtime_pytest" in sys.modules and "queue_runtime" not in sys.modules

def test_blocking(queue_harness_sync):
    import shop
    shop.runtime.dependency_overrides[shop.rate] = lambda: 2
    handle = shop.price.using(delay=60).enqueue_sync(5)
    queue_harness_sync.advance(60)
    queue_harness_sync.drain()
    assert handle.result_sync(timeout=0) == 10

async def enqueue_and_drain(harness):
    import shop
    handle = await shop.price.enqueue(5)
    assert [job.id for job in await harness.enqueued()] == [1]
    await harness.drain()
    return await handle.result(timeout=0)

@pytest.mark.asyncio
async def test_the_next_test_starts_afresh(queue_harness):
    assert await enqueue_and_drain(queue_harness) == 5

@pytest.mark.asyncio
async def test_the_application_cannot_open_its_real_database(queue_harness):
    from queue_runtime import ConfigurationError
    with pytest.raises(ConfigurationError, match="already open"):
        async with queue_harness.runtime.open("sqlite:///real.db"):
            pass

class TestOptions:
    @pytest.fixture
    def queue_harness_options(self):
        return {"deps": 100}

    @pytest.mark.anyio
    @pytest.mark.parametrize("anyio_backend", ["asyncio"])
    async def test_under_anyio(self, queue_harness, anyio_backend):
        assert await enqueue_and_drain(queue_harness) == 105
"""


def run_pytest(folder, *args):
    (folder / "shop.py").write_text(SHOP)
    (folder / "test_shop.py").write_text(TESTS)
    plugins = ["-p", "queue_runtime", "-p", "asyncio", "-p", "anyio"]  # names of entry points
    return subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *args],
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
    ).stdout


def test_one_setting_gives_every_test_a_harness(tmp_path):
    assert "5 passed" in (report := run_pytest(tmp_path, "-o", "queue_app=shop:runtime")), report


def test_a_missing_setting_is_named(tmp_path):
    assert 'name your runtime with queue_app = "' in run_pytest(tmp_path, "-k", "blocking")
