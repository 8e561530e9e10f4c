"""With this folder on PYTHONPATH, a run's choices also reach every process that a test starts."""

import os
import sys

if os.environ.get("QUEUE_RUNTIME_TEST_LOOP") == "uvloop":
    import asyncio

    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

if "libsqlite3" in os.environ.get("LD_PRELOAD", ""):
    # Python was built against a newer SQLite, and names functions that nothing here calls.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    import _sqlite3  # noqa: F401

    sys.setdlopenflags(flags)
