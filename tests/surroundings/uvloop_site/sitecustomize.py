"""With this folder on PYTHONPATH, the tests and every process that they start run on uvloop."""

import asyncio

import uvloop

asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
